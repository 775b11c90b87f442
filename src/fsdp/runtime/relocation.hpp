#pragma once

#include <ATen/core/Tensor.h>

/// Moving a tensor's data to memory of the caller's, with all its aliases.
namespace shoal::fsdp {

/// Of its first element. It may be asked of a tensor whose data the engine has withdrawn.
const void* address_of(const at::Tensor& tensor);
/// Whether it is all of a storage to which nothing else is known to point.
bool can_relocate(const at::Tensor& tensor);
/// `room` is contiguous, with the tensor's shape and dtype. The tensor keeps its memory alive.
void relocate(const at::Tensor& tensor, const at::Tensor& room);

}  // namespace shoal::fsdp
