#include "shoal/backend/record_streams.hpp"

#include <utility>

namespace shoal {
namespace {

thread_local std::optional<bool> innermost_choice;

}  // namespace

AvoidRecordStreams::AvoidRecordStreams(bool avoid) : outer_(std::exchange(innermost_choice, avoid)) {}

AvoidRecordStreams::~AvoidRecordStreams() { innermost_choice = outer_; }

std::optional<bool> AvoidRecordStreams::current() { return innermost_choice; }

}  // namespace shoal
