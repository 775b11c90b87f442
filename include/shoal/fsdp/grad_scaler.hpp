#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <optional>

#include "shoal/fsdp/sharded_model.hpp"

namespace shoal {

struct GradScalerOptions {
  double initial_scale = 65536;
  /// The scale is multiplied by this after `growth_interval` good steps in a row.
  double growth_factor = 2;
  std::int64_t growth_interval = 2000;
  /// The scale is multiplied by this after an overflow.
  double backoff_factor = 0.5;
};

/// Loss scaling for fp16, which keeps small gradients from rounding to zero. If any rank's gradients overflow, all
/// ranks skip the step.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  /// The loss to call backward on.
  at::Tensor scale(const at::Tensor& loss) const { return loss * scale_; }
  /// A collective. Gives the gradients their true size, once a step. Call it yourself only to clip before step().
  void unscale(const ShardedModel& model);
  /// A collective. Steps unless a gradient is not finite, and adjusts the scale. Returns whether it stepped.
  bool step(const ShardedModel& model, torch::optim::Optimizer& optimizer);

  /// To resume a run, pass it as `initial_scale`.
  double current_scale() const { return scale_; }

 private:
  GradScalerOptions options_;
  double scale_;
  std::int64_t good_steps_ = 0;
  /// Set by unscale.
  std::optional<bool> finite_;
};

}  // namespace shoal
