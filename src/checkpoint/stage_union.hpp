#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "checkpoint/format/json.hpp"
#include "checkpoint/state.hpp"

namespace shoal::checkpoint {

/// Puts together the documents of one optimizer that ranks with different parameters saved.
struct StageUnion {
  /// Returns false if `document` contradicts the earlier ones: in its settings, or in a parameter that both have.
  bool add(const Document& document);

  Json saved;
  /// What `saved` refers to.
  std::vector<at::Tensor> tensors;
};

}  // namespace shoal::checkpoint
