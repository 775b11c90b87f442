#include "shoal/fsdp/recompute.hpp"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <utility>

#include "fsdp/autograd/recomputed_call.hpp"
#include "fsdp/runtime/tensors.hpp"

// The reentrant kind: forward makes one node, whose backward builds the graph and runs a nested backward through it.
// The other kind needs hooks on saved tensors, which LibTorch has only under Python.
namespace shoal::detail {
namespace {

using Body = std::function<Tensors(const Tensors&)>;

/// What decides the results of a call on one device, beside its arguments.
class DeviceSetting {
 public:
  explicit DeviceSetting(c10::Device device) : device_(device) {
    if (at::autocast::is_autocast_available(device.type())) {
      autocast_ = {at::autocast::is_autocast_enabled(device.type()), at::autocast::get_autocast_dtype(device.type())};
    }
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    random_ = generator.get_state();
  }

  c10::Device device() const { return device_; }

  void install() const {
    if (autocast_) {
      at::autocast::set_autocast_enabled(device_.type(), autocast_->first);
      at::autocast::set_autocast_dtype(device_.type(), autocast_->second);
    }
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    const std::lock_guard lock(generator.mutex());
    generator.set_state(random_);
  }

 private:
  c10::Device device_;
  std::optional<std::pair<bool, c10::ScalarType>> autocast_;
  at::Tensor random_;
};

/// While it lives, notes the tensors that this thread's ops read and that need a gradient. With edges to the parameters
/// among them, the graph shows a sharded model when it may reduce and step those.
class GradientSources {
 public:
  GradientSources()
      : outer_(std::exchange(innermost_, this)),
        callback_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(on_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {}
  ~GradientSources() {
    at::removeCallback(callback_);
    innermost_ = outer_;
  }
  GradientSources(const GradientSources&) = delete;
  GradientSources& operator=(const GradientSources&) = delete;

  const Tensors& found() const { return found_; }

 private:
  static std::unique_ptr<at::ObserverContext> on_op(const at::RecordFunction& op) {
    if (innermost_ == nullptr || fsdp::PlainOps::active()) return nullptr;
    for (const c10::IValue& argument : op.inputs()) innermost_->note(argument);
    return nullptr;
  }

  void note(const c10::IValue& argument) {
    if (argument.isList()) {
      for (const c10::IValue& element : argument.toListRef()) note(element);
    }
    if (!argument.isTensor() || !argument.toTensor().defined()) return;
    const at::Tensor& tensor = argument.toTensor();
    // A view that was made without gradients answers requires_grad() for its base.
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta == nullptr || !(meta->requires_grad_ || meta->grad_fn_)) return;
    if (known_.insert(tensor.unsafeGetTensorImpl()).second) found_.push_back(tensor);
  }

  static inline thread_local GradientSources* innermost_ = nullptr;
  GradientSources* outer_;
  at::CallbackHandle callback_;
  std::unordered_set<const c10::TensorImpl*> known_;
  Tensors found_;
};

struct Replay : torch::CustomClassHolder {
  Replay(Body function, const Tensors& inputs) : body(std::move(function)) {
    settings.emplace_back(c10::kCPU);
    for (const at::Tensor& input : inputs) {
      if (!input.defined() || input.is_meta()) continue;
      if (std::ranges::count(settings, input.device(), &DeviceSetting::device) == 0)
        settings.emplace_back(input.device());
    }
  }

  Tensors call(const Tensors& inputs) const {
    // A cast that was cached without a graph would give its weight no gradient.
    const auto restore = c10::make_scope_exit(
        [was = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(was); });
    at::autocast::set_autocast_cache_enabled(false);
    return body(inputs);
  }

  Tensors call_again(const Tensors& inputs) const {
    std::vector<DeviceSetting> present;
    present.reserve(settings.size());
    for (const DeviceSetting& setting : settings) present.emplace_back(setting.device());
    const auto restore = c10::make_scope_exit([&] { std::ranges::for_each(present, &DeviceSetting::install); });
    std::ranges::for_each(settings, &DeviceSetting::install);
    const c10::AutoGradMode enable_grad(true);
    return call(inputs);
  }

  Body body;
  std::vector<DeviceSetting> settings;
  /// The node has one to each defined input, and then others.
  std::size_t edges = 0;
};

struct Recomputation : torch::autograd::Function<Recomputation> {
  using Context = torch::autograd::AutogradContext;

  static Tensors forward(Context* context, at::TensorList /*edges*/, const c10::intrusive_ptr<Replay>& replay,
                         const Tensors* inputs, const Tensors* outputs) {
    context->saved_data["replay"] = c10::IValue::make_capsule(replay);
    context->save_for_backward(*inputs);
    context->set_materialize_grads(false);
    return *outputs;
  }

  static Tensors backward(Context* context, const Tensors& gradients) {
    TORCH_CHECK(torch::autograd::Engine::get_default_engine().is_checkpoint_valid() && !c10::GradMode::is_enabled(),
                "shoal::recompute takes a plain backward(), without create_graph or a list of inputs.");
    const auto replay = c10::static_intrusive_pointer_cast<Replay>(context->saved_data["replay"].toCapsule());
    Tensors inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs) {
      if (input.defined()) input = input.detach().set_requires_grad(input.requires_grad());
    }
    const Tensors outputs = replay->call_again(inputs);
    TORCH_CHECK(outputs.size() == gradients.size(), "What shoal::recompute calls returned ", gradients.size(),
                " tensors in forward, and ", outputs.size(), " in backward.");
    Tensors roots;
    Tensors seeds;
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      if (!gradients[index].defined() || !outputs[index].requires_grad()) continue;
      roots.push_back(outputs[index]);
      seeds.push_back(gradients[index]);
    }
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
    Tensors results;
    for (const at::Tensor& input : inputs) {
      if (input.defined()) results.push_back(input.grad());
    }
    // The three further arguments of forward count too.
    results.resize(replay->edges + 3);
    return results;
  }
};

std::int64_t count_writes(const Tensors& tensors) {
  std::int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  return sum;
}

}  // namespace

Tensors recompute(Body function, const Tensors& inputs) {
  if (!c10::GradMode::is_enabled()) return function(inputs);
  const auto replay = c10::make_intrusive<Replay>(std::move(function), inputs);
  const std::uint64_t first_node = at::sequence_number::peek();
  const std::int64_t writes = count_writes(inputs);
  Tensors outputs;
  Tensors read;
  {
    const c10::NoGradGuard no_grad;
    const fsdp::RecomputedCall call(first_node);
    const GradientSources sources;
    outputs = replay->call(inputs);
    // An output may be an input, or a tensor that the function keeps, whose own history must stay.
    for (at::Tensor& output : outputs) {
      TORCH_CHECK(output.defined(), "What shoal::recompute calls must not return an undefined tensor.");
      output = output.detach();
    }
    read = sources.found();
  }
  TORCH_CHECK(count_writes(inputs) == writes, "What shoal::recompute calls must not write to its inputs.");

  Tensors edges;
  std::ranges::copy_if(inputs, std::back_inserter(edges), &at::Tensor::defined);
  for (const at::Tensor& tensor : read) {
    if (std::ranges::any_of(inputs, [&](const at::Tensor& input) { return input.is_same(tensor); })) continue;
    TORCH_CHECK(tensor.is_leaf() || tensor.grad_fn()->sequence_nr() >= first_node,
                "What shoal::recompute calls reads a ", "computed tensor of shape ", tensor.sizes(),
                " that needs a gradient. Pass it among the inputs.");
    if (tensor.is_leaf()) edges.push_back(tensor);
  }
  // A custom kernel may have read a parameter unseen, so the outputs always need a gradient.
  edges.push_back(at::empty({0}).set_requires_grad(true));
  replay->edges = edges.size();
  return Recomputation::apply(at::TensorList(edges), replay, &inputs, &outputs);
}

}  // namespace shoal::detail
