#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "fsdp/schedule/events.hpp"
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

  /// Comes before what it tells of.
  void tell(Event::Kind kind, std::size_t unit = 0, std::uint64_t value = 0, std::size_t run = 0) const {
    if (relay)
      relay({kind, static_cast<std::int64_t>(unit), static_cast<std::int64_t>(value), static_cast<std::int64_t>(run)});
  }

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
  Relay relay;
};

}  // namespace shoal::fsdp
