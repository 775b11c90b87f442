#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "fsdp/runtime/tensors.hpp"
#include "fsdp/schedule/gradient_flow.hpp"
#include "fsdp/schedule/pass.hpp"
#include "fsdp/schedule/recorder.hpp"
#include "fsdp/schedule/residency.hpp"

namespace shoal::fsdp {

/// The parts of a schedule that forward and backward both drive.
struct Machinery {
  Machinery(std::vector<std::shared_ptr<ScheduledUnit>> scheduled, Calls calls)
      : units(std::move(scheduled)), pass(units, context, residency, calls) {}

  /// After a failure. Drops the gradients that have not reached their shards and, with `release`, the idle weights.
  void start_over(bool release) noexcept {
    gradients.discard();
    try {
      const PlainOps plain;
      if (release) residency.release_idle(/*may_carry=*/false);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group reports its failure again when used.
    }
  }

  /// For all of it. Autograd's threads call in as well as the user's.
  std::recursive_mutex mutex;
  UnitTree units;
  Context context{units[0].device};
  Recorder recorder{units.size()};
  Residency residency{units, context, recorder};
  Pass pass;
  GradientFlow gradients{units, context, pass};
};

}  // namespace shoal::fsdp
