#include "fsdp/runtime/fused_route.hpp"

#include <ATen/ops/_fused_adamw_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace shoal::fsdp {
namespace {

std::atomic<bool> rounds_alike = false;

/// The places of the operator's arguments. The first five are the lists of a FusedBatch.
enum Argument : std::uint8_t { Steps = 5, Rate, Beta1, Beta2, Decay, Eps, Amsgrad, Maximize, Scale, FoundInf, Count };

constexpr auto& kLists = FusedBatch::kLists;

/// Nothing unless all tensors are plain, and on the CPU.
std::optional<std::vector<FusedBatch>> batches_of(c10::ArrayRef<c10::IValue> arguments) {
  const c10::IValue& rate = arguments[Rate];
  const auto counts = arguments[Steps].toListRef();
  std::vector<FusedBatch> batches;
  for (std::size_t index = 0; index < counts.size(); ++index) {
    const at::Tensor& parameter = arguments[0].toListRef().at(index).toTensor();
    if (!parameter.is_cpu()) return std::nullopt;
    const AdamSettings settings{rate.isTensor() ? rate.toTensor().item<double>() : rate.toDouble(),
                                arguments[Beta1].toDouble(),
                                arguments[Beta2].toDouble(),
                                arguments[Decay].toDouble(),
                                arguments[Eps].toDouble(),
                                arguments[Maximize].toBool(),
                                counts[index].toTensor().item<std::int64_t>()};
    if (parameter.numel() == 0) continue;
    if (batches.empty() || batches.back().settings != settings ||
        batches.back().parameters.back().dtype() != parameter.dtype()) {
      batches.push_back({settings});
    }
    for (std::size_t list = 0; list < kLists.size() - (arguments[Amsgrad].toBool() ? 0 : 1); ++list) {
      const at::Tensor& tensor = arguments[list].toListRef().at(index).toTensor();
      const bool is_plain = tensor.is_cpu() && tensor.layout() == c10::kStrided && tensor.is_contiguous();
      if (!is_plain || tensor.dtype() != parameter.dtype() || tensor.numel() != parameter.numel()) return std::nullopt;
      (batches.back().*kLists.at(list)).push_back(tensor);
    }
  }
  return batches;
}

/// Steps the elements that fill no vector in a buffer where they do.
void step_rounding_alike(const FusedBatch& batch, const std::optional<at::Tensor>& scale,
                         const std::optional<at::Tensor>& found_inf) {
  constexpr std::int64_t kVectorBytes = 128;
  const std::int64_t width = batch.parameters.front().element_size();
  const auto over = [&](void* data, std::int64_t bytes) {
    return at::from_blob(data, {bytes / width}, batch.parameters.front().scalar_type());
  };
  FusedBatch padded;
  std::array<std::vector<std::byte>, kLists.size()> tails;
  const auto for_each_tail = [&](const auto& visit) {
    for (std::size_t list = 0; list < kLists.size(); ++list) {
      std::size_t offset = 0;
      for (const at::Tensor& tensor : batch.*kLists.at(list)) {
        const std::size_t bytes = tensor.nbytes() % kVectorBytes;
        visit(list, static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes() - bytes, bytes, offset);
        offset += bytes;
      }
    }
  };
  for_each_tail([&](std::size_t list, std::byte* data, std::size_t body, std::size_t bytes, std::size_t /*offset*/) {
    if (body > 0) (padded.*kLists.at(list)).push_back(over(data, static_cast<std::int64_t>(body)));
    tails.at(list).insert(tails.at(list).end(), data + body, data + body + bytes);
  });
  for (std::size_t list = 0; list < kLists.size(); ++list) {
    std::vector<std::byte>& tail = tails.at(list);
    tail.resize((tail.size() + kVectorBytes - 1) / kVectorBytes * kVectorBytes);
    if (!tail.empty()) (padded.*kLists.at(list)).push_back(over(tail.data(), std::ssize(tail)));
  }
  const AdamSettings& settings = batch.settings;
  const std::vector<at::Tensor> steps(padded.parameters.size(), at::full({}, settings.step, c10::kFloat));
  at::cpu::_fused_adamw_(padded.parameters, padded.gradients, padded.averages, padded.squares, padded.maxima, steps,
                         settings.lr, settings.beta1, settings.beta2, settings.weight_decay, settings.eps,
                         !batch.maxima.empty(), settings.maximize, scale, found_inf);
  for_each_tail([&](std::size_t list, std::byte* data, std::size_t body, std::size_t bytes, std::size_t offset) {
    if (bytes > 0) std::memcpy(data + body, tails.at(list).data() + offset, bytes);
  });
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, Count);
  const auto scale = arguments[Scale].toOptional<at::Tensor>();
  const auto found_inf = arguments[FoundInf].toOptional<at::Tensor>();
  const auto observer = scale || found_inf ? nullptr : std::dynamic_pointer_cast<StepObserver>(write_observer());
  const auto batches = observer || rounds_alike ? batches_of(arguments) : std::nullopt;
  if (!batches) return announce_and_call(op, keys, stack);
  for (const FusedBatch& batch : *batches) {
    if (observer) {
      const Unobserved own_writes;
      observer->step(batch);
      continue;
    }
    for (const auto list : kLists) {
      for (const at::Tensor& tensor : batch.*list) {
        if (scale || list != &FusedBatch::gradients) announce_write(tensor, Write::Changes);
      }
    }
    step_rounding_alike(batch, scale, found_inf);
  }
  torch::jit::drop(*stack, Count);
}

void install_route() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Never destroyed, since other threads may still call operators at the exit.
    auto& library =
        *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    for (const char* name : {"_fused_adamw_", "_fused_adamw_.tensor_lr"})
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<route>());
  });
}

}  // namespace

void observe_steps(std::weak_ptr<StepObserver> observer) {
  install_route();
  observe_writes(std::move(observer));
}

void round_all_elements_alike() {
  install_route();
  rounds_alike = true;
}

}  // namespace shoal::fsdp
