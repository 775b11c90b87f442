#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "shoal/survive/survive.hpp"
#include "survive/memory/recorder.hpp"

namespace shoal::survival {

/// The documents that a run adds to a checkpoint. The second holds what its front wants.
inline constexpr const char* kStepsName = "run/steps";
inline constexpr const char* kRunName = "run/values";

/// The settings that a program chose for its optimizers and schedulers, as text and by name.
using Settings = std::map<std::string, std::string>;

/// What the two languages' runs have in common. All ranks make the same calls.
class Protection {
 public:
  /// `group` is one of Shoal's, with all ranks, that nothing else uses. Null in a world of one.
  Protection(const c10::intrusive_ptr<c10d::Backend>& group, ProtectOptions options);

  /// Whether steps must be described at all.
  bool is_recording() const { return memory_ != nullptr; }
  std::int64_t steps_done() const { return steps_done_; }

  /// Loads the last whole step from memory or from the folder. Returns false if the job has none. Otherwise resume()
  /// must follow. With `defers`, optimizer state is read straight into memory files.
  bool restore(checkpoint::LoadSteps steps, bool defers);
  /// Protects the restored state in its new place. `steps` counts only for a checkpoint that no run wrote. The
  /// settings are those before restore() and after it.
  void resume(std::optional<std::int64_t> steps, const Settings& given, const Settings& restored,
              const std::function<Snapshot()>& describe);

  /// `advance` steps the optimizers and the scheduler, and describes the result. See Recorder::prepare for the rest.
  void step(bool defers, const std::vector<at::Tensor>& written, const std::function<Snapshot()>& advance);

  /// Returns how to wait for it.
  std::function<void()> save(const checkpoint::Describe& describe, int keep_last, bool in_background) const;

 private:
  struct Memory;

  void record(Snapshot snapshot, bool backs_up);
  /// Returns whether there was a recovery to report.
  bool report(const std::string& source) const;

  checkpoint::Ranks ranks_;
  ProtectOptions options_;
  std::shared_ptr<void> folder_lock_;
  std::int64_t number_ = 0;
  std::string key_;
  std::vector<std::string> hosts_;
  std::shared_ptr<Memory> memory_;
  std::int64_t generation_ = 0;
  std::int64_t steps_done_ = 0;
  bool is_first_record_ = true;
  std::string source_;
  /// A step was left half done.
  bool is_broken_ = false;
};

}  // namespace shoal::survival
