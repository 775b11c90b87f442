#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "checkpoint/ranks.hpp"
#include "checkpoint/state.hpp"

namespace shoal::checkpoint {

/// A front's description of its job. It is called where a failure on one rank reaches all.
using Describe = std::function<JobState()>;

/// Marks the parameters that need no gradient, have no optimizer state, and are not among those to `keep`.
void leave_out_frozen(JobState& state, const std::set<std::string>& keep);

/// Replaces what this thread calls before each of its saves. What that throws reaches the caller.
void observe_saves(std::weak_ptr<const std::function<void()>> observer);

void save_state(const Ranks& ranks, const std::filesystem::path& root, const Describe& describe, int keep_last);

/// Returns once this rank's share is copied. The result waits for the rest and throws its error; it is a collective
/// the first time that it is called.
std::function<void()> start_saving_state(const Ranks& ranks, const std::filesystem::path& root,
                                         const Describe& describe, int keep_last);

/// Waits for the group's save in the background, if no one has yet.
void finish_background_save(const Ranks& ranks);
/// After a fault: waits only for this rank's own files.
void abandon_background_saves();
/// For the error of a save that has no caller to get it. It is printed, and the process will exit with 1.
void report_failed_save(const std::string& problem);
/// For the end of the process: lets all saves end, without the groups. Returns false if any failed and no caller was
/// told, and the process then exits with 1.
bool end_background_saves();

}  // namespace shoal::checkpoint
