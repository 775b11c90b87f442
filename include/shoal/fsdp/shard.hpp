#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/fsdp/region.hpp"

namespace shoal {

/// The part of one of the model's parameters that lies in a shard.
struct ShardSlice {
  /// More than one for a tied parameter.
  std::vector<std::string> names;
  /// Of the whole parameter.
  std::vector<std::int64_t> shape;
  /// This rank owns `count` elements, which may be none. The first has the index `first` in row-major order.
  std::int64_t first = 0;
  std::int64_t count = 0;
  /// Where they start in the shard.
  std::int64_t offset = 0;
  /// Which elements they are. If it is empty, as in a flat shard, they are consecutive.
  Region region;
};

/// One tensor that the optimizer steps. It may be written between passes, by any means.
struct Shard {
  /// The tensor that the optimizer holds. In Python it is a DTensor around `local`; in C++ the two are the same.
  at::Tensor parameter;
  /// Contiguous.
  at::Tensor local;
  /// One with `use_orig_params`. Otherwise one for each parameter in the flat shard, with zeros between them.
  std::vector<ShardSlice> slices;
  /// True on exactly one of the ranks that own the same elements.
  bool primary = true;
};

}  // namespace shoal
