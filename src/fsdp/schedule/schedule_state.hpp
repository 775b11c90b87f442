#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "fsdp/schedule/gradient_flow.hpp"
#include "fsdp/schedule/pass.hpp"
#include "fsdp/schedule/recorder.hpp"
#include "fsdp/schedule/residency.hpp"

namespace shoal::fsdp {

/// The parts of a schedule that forward and backward both drive.
struct ScheduleState {
  ScheduleState(std::vector<std::shared_ptr<ScheduledUnit>> scheduled, Calls calls)
      : units(std::move(scheduled)),
        residency(units, context, recorder, calls),
        pass(units, context, residency, calls) {}

  /// For all of it. Autograd's threads call in as well as the user's.
  std::recursive_mutex mutex;
  UnitTree units;
  Context context{units[0].device};
  Recorder recorder{units.size()};
  Residency residency;
  Pass pass;
  GradientFlow gradients{units, context, pass};
  /// Runs when a backward has ended, and the shards have the gradients that it reduced.
  std::function<void()> after_backward;
};

}  // namespace shoal::fsdp
