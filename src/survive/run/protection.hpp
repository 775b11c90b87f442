#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "shoal/comm/communicator.hpp"
#include "shoal/survive/survive.hpp"
#include "survive/memory/recorder.hpp"
#include "survive/run/front.hpp"

namespace shoal::survival {

/// Where a run's state is kept: in records, on another host and in its folder. All ranks make the same calls.
class Protection {
 public:
  /// `group` is one of Shoal's, with all ranks, that nothing else uses. Null in a world of one.
  Protection(const c10::intrusive_ptr<c10d::Backend>& group, ProtectOptions options);
  ~Protection();
  Protection(const Protection&) = delete;
  Protection& operator=(const Protection&) = delete;

  /// Null if nothing would run the job again after a fault.
  Recorder* recorder() const;
  /// False once another run has begun.
  bool is_current() const;
  bool has_folder() const { return !options_.folder.empty(); }
  /// Of the newest checkpoint when the run began.
  std::int64_t steps_on_disk() const { return steps_on_disk_; }

  struct Restored {
    /// 0 for a checkpoint that no run wrote.
    std::int64_t steps = 0;
    bool is_from_folder = false;
  };
  /// Loads the last whole step from memory or from the folder, if the job has one.
  std::optional<Restored> restore(checkpoint::LoadSteps steps);
  void load_folder(const checkpoint::LoadSteps& steps) const;
  /// Says where the run goes on from. The settings are those before restore() and after it.
  void announce(const Restored& restored, const Settings& given, const Settings& found) const;

  /// Writes a record, or without a snapshot keeps the last. settle() must follow before the next. Unless the caller
  /// `goes_on` meanwhile, it must follow at once. It waits for no other rank.
  void write(std::int64_t step, const Snapshot* snapshot, bool goes_on);
  /// Waits until all ranks have written, if that is due. Returns whether any has raised `flag`.
  bool settle(bool flag = false);
  /// The job has got further.
  void note_step(std::int64_t step) const;

  /// Returns how to wait for it.
  std::function<void()> save(std::int64_t steps, const checkpoint::Describe& describe, int keep_last,
                             bool in_background) const;

 private:
  struct Memory;
  struct Unsettled {
    std::int64_t step = 0;
    bool is_written = false;
  };

  /// The hosts that have had notice send their last record to the others, and leave. The others throw.
  [[noreturn]] void hand_over(std::int64_t step);
  /// Returns whether there was a recovery to report.
  bool report(const std::string& source) const;

  checkpoint::Ranks ranks_;
  ProtectOptions options_;
  std::shared_ptr<void> folder_lock_;
  std::int64_t steps_on_disk_ = 0;
  std::int64_t number_ = 0;
  std::string key_;
  std::vector<std::string> hosts_;
  std::shared_ptr<Memory> memory_;
  /// For barriers that a rank joins in the midst of the program's own calls, and perhaps never.
  std::unique_ptr<comm::Communicator> aside_;
  /// Null on one host.
  std::shared_ptr<void> notice_;
  std::int64_t generation_ = 0;
  std::int64_t serial_ = 0;
  std::optional<Unsettled> unsettled_;
  /// Nothing before the first record.
  std::optional<std::int64_t> last_backed_up_;
};

}  // namespace shoal::survival
