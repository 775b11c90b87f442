#include "comm/group/forming.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "comm/group/request_state.hpp"

namespace shoal::comm {

std::shared_ptr<Fabric> form_subgroup(Health& stand_in, std::shared_ptr<MonitorSet> all_monitors, Store& store,
                                      Settings settings, Milliseconds timeout) {
  const Members& members = stand_in.members();
  const Instant start = Clock::now();
  const auto check = [&](int awaited) {
    stand_in.monitor().note_blocked_on(members.ranks[awaited]);
    stand_in.note_wait_since(start);
    stand_in.check({.call = 1, .stalled_since = start, .now = Clock::now()});
  };
  stand_in.note_issued(1);
  Fault fault;
  try {
    auto fabric = Fabric::create(store, std::move(settings), timeout, std::move(all_monitors), check);
    stand_in.history().finish(1);
    return fabric;
  } catch (const Error& error) {
    fault = {error.kind(), error.what(), error.culprits()};
  }

  // A rank that did not come may itself be waiting, as when the groups of a mesh form one after another.
  const auto absent = std::ranges::find_first_of(members.names, fault.culprits);
  if (fault.kind == ErrorKind::Timeout && absent != members.names.end()) {
    stand_in.monitor().note_blocked_on(members.ranks[absent - members.names.begin()], true);
    for (; !stand_in.error(); std::this_thread::sleep_for(Milliseconds(2))) {
      if (const auto findings = stand_in.investigate()) {
        fault = pass_blame_on(fault, findings->waits);
        break;
      }
    }
  }
  const Error standing = stand_in.fail(std::move(fault));
  stand_in.note_raised(standing);
  throw copy_of(standing);
}

}  // namespace shoal::comm
