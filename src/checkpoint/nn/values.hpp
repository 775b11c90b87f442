#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <vector>

#include "checkpoint/format/json.hpp"

/// LibTorch's values as the tagged JSON of docs/checkpoint-format.md.
namespace shoal::checkpoint {

/// Appends the tensors that the result refers to.
Json encode_value(const c10::IValue& value, std::vector<at::Tensor>& tensors, int depth = 0);

/// What only Python has becomes the nearest thing: a set a list, bytes and huge integers strings.
c10::IValue decode_value(const Json& json, const std::vector<at::Tensor>& tensors);

}  // namespace shoal::checkpoint
