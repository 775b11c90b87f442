#pragma once

#include <vector>

#include "checkpoint/load.hpp"
#include "survive/memory/spent_gradients.hpp"
#include "survive/run/front.hpp"

/// The gradients that a turn leaves, as a document of records and checkpoints.
namespace shoal::survival {

inline constexpr const char* kGradientsName = "run/gradients";

/// With `spent`, it has none of their values.
checkpoint::Document describe_gradients(const std::vector<checkpoint::LocalTensor>& model, const Gradients& gradients,
                                        SpentGradients* spent);

struct RestoredGradients {
  Gradients all;
  /// Those of them that were spent, and are zeros now.
  std::vector<at::Tensor> lost;
};

/// For LoadSteps::accept. They have their values once the load has ended.
RestoredGradients read_gradients(const checkpoint::Loaded& loaded, const std::vector<checkpoint::LocalTensor>& model);

}  // namespace shoal::survival
