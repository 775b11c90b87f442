#pragma once

#include <map>
#include <string>

#include "checkpoint/load.hpp"
#include "checkpoint/state.hpp"
#include "shoal/checkpoint/checkpoint.hpp"

/// A job in C++, in the plain terms of state.hpp.
namespace shoal::checkpoint {

JobState describe_job(const ShardedModel& model, const Optimizers& optimizers);
/// The optimizers' settings as text, for messages, under names such as "lr of group 0".
std::map<std::string, std::string> describe_settings(const Optimizers& optimizers);
Document encode_extra(const Extra& extra);
Extra decode_extra(const Document& document);

/// A load of the model and the optimizers. It fills in `documents`, and removes those that the checkpoint lacks. All
/// three must outlive the steps.
LoadSteps steps_to_load(const ShardedModel& model, const Optimizers& optimizers, Documents& documents);

}  // namespace shoal::checkpoint
