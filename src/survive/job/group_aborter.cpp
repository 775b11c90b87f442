#include "survive/job/group_aborter.hpp"

#include <utility>

#include "backend/recovery.hpp"

namespace shoal::survival {

GroupAborter::GroupAborter(KeeperClient& keeper, std::chrono::milliseconds poll) {
  comm::start_thread("shoal-survive", [this, &keeper, poll] {
    for (bool alarmed = false; !keeper.has_ended();) {
      // A group that is being made as the alarm comes is caught by a later round.
      abort(/*only_for_fault=*/!alarmed);
      if (const std::optional<protocol::Message> message = keeper.listen(alarmed ? backend::kSignalPoll : poll)) {
        alarmed = std::holds_alternative<protocol::Alarm>(*message) || std::holds_alternative<protocol::Stop>(*message);
        if (std::holds_alternative<protocol::Done>(*message)) disarm();
      }
    }
  }).detach();
}

void GroupAborter::arm(Run run) {
  const std::scoped_lock lock(mutex_);
  run_ = std::move(run);
}

void GroupAborter::watch(const c10::intrusive_ptr<c10d::Backend>& backend) {
  const std::scoped_lock lock(mutex_);
  watched_ = backend;
}

void GroupAborter::abort(bool only_for_fault) try {
  const std::scoped_lock lock(mutex_);
  if (!run_.abort || (only_for_fault && !run_.has_fault())) return;
  backend::abort_all_groups("another rank was lost");
  run_.abort();
  if (const auto other = watched_.lock()) other->abort();
} catch (const std::exception&) {
  return;  // Such a group's calls end at its timeout.
}

}  // namespace shoal::survival
