#pragma once

#include <set>
#include <string>

#include "checkpoint/contents.hpp"
#include "checkpoint/state.hpp"

/// A checkpoint may leave frozen parameters out. It keeps a *sample* of each, its first few elements, so that a load
/// can tell whether the model has the weights that the trained ones belong to.
namespace shoal::checkpoint {

/// Marks the parameters that need no gradient, have no optimizer state, and are not among those to `keep`.
void leave_out_frozen(JobState& state, const std::set<std::string>& keep);

void add_samples(Outgoing& outgoing, const LocalTensor& frozen);

/// The sample that stands for the part, or null.
const StoredTensor* find_sample(const Incoming& incoming, const LocalTensor& local, const Part& part);
/// Why the part cannot be the one that was sampled, or an empty string.
std::string compare_with_sample(const Incoming& incoming, const StoredTensor& sample, const LocalTensor& local,
                                const Part& part);

}  // namespace shoal::checkpoint
