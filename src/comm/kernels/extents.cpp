#include "comm/kernels/extents.hpp"

#include <array>
#include <cstdint>
#include <cstring>

namespace shoal::comm {
namespace {

alignas(64) constexpr std::array<std::byte, 4096> kZeros = {};
/// Of an output that is added to several times.
constexpr std::size_t kNearestCacheBytes = 8192;

}  // namespace

void ExtentKernels::pack(std::byte* to, Cursor& from, std::size_t bytes) const {
  from.walk(bytes, [&](const Extent& extent) {
    if (extent.data) {
      kernels_.copy(to, extent.data, extent.bytes);
    } else {
      std::memset(to, 0, extent.bytes);
    }
    to += extent.bytes;
  });
}

void ExtentKernels::unpack(Cursor& to, const std::byte* from, std::size_t bytes, bool non_temporal) const {
  to.walk(bytes, [&](const Extent& extent) {
    if (extent.data != from)
      (non_temporal ? kernels_.copy_non_temporal : kernels_.copy)(extent.data, from, extent.bytes);
    from += extent.bytes;
  });
}

void ExtentKernels::copy(Cursor& to, Cursor& from, std::size_t bytes, bool non_temporal) const {
  from.walk(bytes, [&](const Extent& extent) { unpack(to, extent.data, extent.bytes, non_temporal); });
}

void ExtentKernels::reduce(const Formula& formula, const ExtentLists& inputs, const double* factors, Cursor& output,
                           bool non_temporal) {
  const std::size_t input_size = size_of(formula.input);
  const std::size_t output_size = size_of(formula.output);
  // A non-temporal result passes through a block that stays in the core's cache. Blocks end where cache lines do.
  constexpr std::size_t kBlockBytes = 131072;
  const auto block_bytes_at = [](const std::byte* data) {
    return kBlockBytes - reinterpret_cast<std::uintptr_t>(data) % 64;
  };
  if (non_temporal) block_.resize(kBlockBytes);
  cursors_.resize(inputs.size());
  pointers_.resize(inputs.size());
  for (int k = 0; k < inputs.size(); ++k) cursors_[k] = Cursor(inputs[k]);
  for (std::size_t left = inputs.bytes(0); left > 0;) {
    // The longest run that is contiguous in the output and in every input.
    const bool by_block = non_temporal && !output.peek(SIZE_MAX).accumulate;
    std::size_t most = by_block ? block_bytes_at(output.peek(SIZE_MAX).data) : SIZE_MAX;
    if (formula.one_by_one) most = std::min(most, kNearestCacheBytes);
    std::size_t bytes = std::min(left, output.peek(most).bytes / output_size * input_size);
    for (int k = 0; k < inputs.size(); ++k) {
      const Extent next = cursors_[k].peek(bytes);
      pointers_[k] = next.data ? next.data : kZeros.data();
      bytes = next.data ? next.bytes : std::min(next.bytes, kZeros.size());
    }
    for (Cursor& cursor : cursors_) cursor.take(bytes);
    const std::size_t count = bytes / input_size;
    const Extent target = output.take(count * output_size);
    std::byte* const sum = by_block ? block_.data() : target.data;
    for (int k = 0; formula.one_by_one && k < inputs.size(); ++k)
      comm::reduce(kernels_, formula, {&pointers_[k], 1, nullptr, sum, nullptr, count, k > 0 || target.accumulate});
    if (!formula.one_by_one)
      comm::reduce(kernels_, formula,
                   {pointers_.data(), inputs.size(), factors, sum, nullptr, count, target.accumulate});
    if (by_block) kernels_.copy_non_temporal(target.data, block_.data(), target.bytes);
    left -= bytes;
  }
}

}  // namespace shoal::comm
