#include "fsdp/unit/unfilled.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

/// Real data has this many bytes of the mark in a row only on purpose.
constexpr std::size_t kRunBytes = 16;

/// One element's bytes, on a little-endian machine.
std::string mark_of(c10::ScalarType dtype) {
  const c10::ScalarType real = c10::toRealValueType(dtype);
  std::string mark(c10::elementSize(real), '\xA5');
  if (c10::isFloatingType(real)) {
    mark.back() = '\x7F';
    if (mark.size() > 1) mark[mark.size() - 2] = '\xFD';  // The rest of the exponent, and the bit of a quiet NaN.
  }
  return real == dtype ? mark : mark + mark;
}

}  // namespace

void mark_unfilled(const at::Tensor& tensor) {
  const PlainOps plain;
  const std::string mark = mark_of(tensor.scalar_type());
  const at::Tensor element = at::empty({}, tensor.options().device(c10::kCPU));
  std::memcpy(element.mutable_data_ptr(), mark.data(), mark.size());
  // Copying a bool would turn the mark into true.
  const auto raw = [](const at::Tensor& any) { return any.scalar_type() == c10::kBool ? any.view(c10::kByte) : any; };
  raw(tensor.variable_data()).copy_(raw(element).to(tensor.device()).expand(tensor.sizes()));
}

bool is_unfilled(const at::Tensor& tensor, bool trainable) {
  if (tensor.numel() == 0) return false;
  const PlainOps plain;
  if (trainable) return tensor.isnan().any().item<bool>();

  const bool has_no_such_value =
      tensor.is_floating_point() || tensor.is_complex() || tensor.scalar_type() == c10::kBool;
  if (!has_no_such_value && tensor.nbytes() < sizeof(std::int32_t)) return false;
  const std::string mark = mark_of(tensor.scalar_type());
  std::string run;
  while (run.size() < std::min(kRunBytes, tensor.nbytes())) run += mark;
  const at::Tensor raw = tensor.scalar_type() == c10::kBool ? tensor.view(c10::kByte) : tensor;
  const at::Tensor dense = raw.variable_data().contiguous().cpu();
  const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  // Integers have no spare value, so only a tensor that is nothing but the mark counts.
  if (!has_no_such_value) return bytes.find_first_not_of(mark.front()) == std::string_view::npos;
  return bytes.find(run) != std::string_view::npos;
}

}  // namespace shoal::fsdp
