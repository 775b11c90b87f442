#pragma once

#include <ATen/core/Tensor.h>

// A tensor that comes from the meta device gets a mark in place of values, so that one that nobody filled is named
// instead of trained on. The mark of a floating tensor is a NaN of its own.
namespace shoal::fsdp {

void mark_unfilled(const at::Tensor& tensor);

/// Whether some of the mark is left. In a `trainable` tensor any NaN counts, since arithmetic may have changed the
/// mark. Any other may hold packed bits, or NaN on purpose, so it takes a run of the mark's exact bytes.
bool is_unfilled(const at::Tensor& tensor, bool trainable);

}  // namespace shoal::fsdp
