#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "comm/faults/health.hpp"
#include "comm/faults/signature.hpp"
#include "comm/kernels/extents.hpp"
#include "comm/shm/host.hpp"
#include "shoal/comm/collectives.hpp"

namespace shoal::comm {

/// A collective with its arguments checked, in the one form that the algorithms take.
///
///   kind                        inputs            outputs
///   all-gather, broadcast       one list          one for each member
///   shared all-gather           the whole parts   one for each member
///   reduce-scatter, reduce      one for each      one list
///   all-reduce                  one list          one list
///   gather, scatter, all-to-all one for each      one for each
struct CallPlan {
  Signature signature;
  ExtentLists inputs;
  ExtentLists outputs;
  WeightedFormula weighted;
  int root = -1;
  std::vector<std::vector<std::byte>>* blocks = nullptr;  ///< Of an AllGatherAnySize, which has no lists.
};

/// Each overwrites `plan`, whose capacity it reuses, leaving the call's number to be filled in. The first throws
/// std::invalid_argument for a bad argument.
void make_plan(CallPlan& plan, const Collective& collective, std::string_view label, const Members& members);
void make_plan(CallPlan& plan, CallKind kind, std::string_view label);

/// Throws std::invalid_argument if there are elements but no data, or too many to address.
Extent checked_extent(const void* data, std::size_t count, DataType type);
void check_member(int member, const Members& members, const char* role);

}  // namespace shoal::comm
