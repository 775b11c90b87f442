#include "fsdp/model/microbatches.hpp"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <mutex>

#include "comm/hash.hpp"
#include "fsdp/gradients/gradient_norm.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/fused_route.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

constexpr int kEventTag = 0x5e0a1;
/// A message has a model's number, the count of autograd nodes since the last, and the fields of an Event.
constexpr std::int64_t kMessageFields = 6;
/// In place of a model's number.
constexpr std::int64_t kRoundEnds = -1;
constexpr std::int64_t kLoopLeft = -2;

}  // namespace

Microbatches::Microbatches(std::vector<Model*> models, std::vector<at::Tensor> plain, std::optional<Group> world,
                           std::int64_t count, std::uint64_t seed)
    : models_(std::move(models)), plain_(std::move(plain)), world_(std::move(world)), count_(count), seed_(seed) {
  TORCH_CHECK_VALUE(count >= 1, "microbatches needs a count of at least 1, not ", count, ".");
  if (world_) std::tie(rank_, ranks_) = std::pair(world_->rank(), world_->size());
  TORCH_CHECK_VALUE(plain_.empty() || ranks_ == 1, "microbatches sums only the gradients of parameters that Shoal has ",
                    "sharded or replicated, and this model trains others. Pass it to fully_shard, and ignore none.");
  for (const Model* model : models_) {
    model->check_spans(rank_, ranks_);
    device_ = model->units().front()->options().device.value();
  }
  if (!plain_.empty()) device_ = plain_.front().device();
  if (ranks_ > 1)
    Collectives(device_).barrier(*world_, c10::str("begin ", count, " microbatches with the seed ", seed));
  round_all_elements_alike();
  take_norms_exactly();
  scale_gradients(static_cast<double>(count));

  for (const c10::Device device : {c10::Device(c10::kCPU), device_}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    generators_.emplace_back(generator, generator.get_state());
  }
}

std::uint64_t Microbatches::seed_of(std::int64_t index) const { return comm::Hash().add(seed_).add(index).value(); }

std::optional<std::int64_t> Microbatches::next() {
  if (has_ended_) return std::nullopt;
  end_round();
  const std::int64_t first = std::exchange(next_first_, next_first_ + ranks_);
  for (Model* model : models_) {
    if (first < count_) model->begin_round();
  }
  if (first + rank_ >= count_) {
    if (first < count_) replay();
    end();
    scale_gradients(1 / static_cast<double>(count_));
    return std::nullopt;
  }
  if (rank_ == 0 && next_first_ > count_) {
    first_idle_ = static_cast<int>(count_ - first);
    last_node_ = at::sequence_number::peek();
    for (std::int64_t number = 0; number < std::ssize(models_); ++number)
      models_[number]->set_relay([this, number](const Event& event) { send(number, event); });
  }
  for (auto& [generator, outside] : generators_) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed_of(first + rank_));
  }
  return first + rank_;
}

void Microbatches::end_round() {
  for (const Model* model : models_) {
    TORCH_CHECK(next_first_ == 0 || std::ranges::none_of(model->units(), &Unit::has_unsynced_gradients),
                "A microbatch has left gradients that no backward through the model has reduced.");
  }
  if (first_idle_) send(kRoundEnds, {});
  first_idle_.reset();
}

void Microbatches::end() noexcept {
  if (std::exchange(has_ended_, true)) return;
  for (Model* model : models_) model->end_rounds();
  try {
    for (auto& [generator, outside] : generators_) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(outside);
    }
    if (first_idle_) send(kLoopLeft, {});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
  }
}

void Microbatches::send(std::int64_t model, const Event& event) {
  const PlainOps plain;
  // A device's backward runs on another thread, whose count is its own.
  const std::uint64_t now = at::sequence_number::peek();
  const auto nodes = static_cast<std::int64_t>(now - std::min(now, last_node_));
  last_node_ = std::max(now, last_node_);
  const std::array<std::int64_t, kMessageFields> fields{model, nodes, event.kind, event.unit, event.value, event.run};
  std::vector message{at::tensor(fields, at::TensorOptions(c10::kLong)).to(device_)};
  for (int idle = first_idle_.value(); idle < ranks_; ++idle)
    world_.value().backend()->send(message, idle, kEventTag)->wait();
}

void Microbatches::replay() {
  for (;;) {
    at::Tensor fields;
    {
      const PlainOps plain;
      std::vector message{at::empty({kMessageFields}, at::TensorOptions(device_).dtype(c10::kLong))};
      world_.value().backend()->recv(message, 0, kEventTag)->wait();
      fields = message[0].cpu();
    }
    const std::int64_t* const field = fields.const_data_ptr<std::int64_t>();
    if (field[0] == kRoundEnds) return;
    TORCH_CHECK(field[0] != kLoopLeft,
                "Rank 0 has left the loop over microbatches in its last round, by an error or a ",
                "break, while this rank had no microbatch and was waiting for that round to end.");
    for (std::int64_t node = 0; node < field[1]; ++node) at::sequence_number::get_and_increment();
    models_.at(field[0])->replay({static_cast<Event::Kind>(field[2]), field[3], field[4], field[5]});
  }
}

void Microbatches::scale_gradients(double factor) const {
  const c10::NoGradGuard no_grad;
  const auto scale = [factor](at::Tensor gradient) {
    if (!gradient.defined()) return;
    // Adding 0 turns -0 into 0, as the zeros of an idle rank do in some layouts. Narrow types would round the factor.
    if (gradient.is_sparse() || gradient.element_size() < 4) {
      gradient.is_sparse() ? gradient.mul_(factor) : gradient.mul_(factor).add_(0);
    } else {
      at::add_out(gradient, at::zeros({}, gradient.options()), gradient, factor);
    }
  };
  for (const Model* model : models_) model->for_each_gradient(scale);
  for (const at::Tensor& parameter : plain_) scale(parameter.grad());
}

}  // namespace shoal::fsdp
