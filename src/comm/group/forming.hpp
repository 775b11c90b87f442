#pragma once

#include <memory>

#include "comm/faults/health.hpp"
#include "comm/group/fabric.hpp"

namespace shoal::comm {

/// Makes the fabric of a subgroup that has connections of its own. Meanwhile its members hear of deaths, and of each
/// other's troubles, through `stand_in`: a group of the same members on the parent's fabric, whose one call this is.
std::shared_ptr<Fabric> form_subgroup(Health& stand_in, std::shared_ptr<MonitorSet> all_monitors, Store& store,
                                      Settings settings, Milliseconds timeout);

}  // namespace shoal::comm
