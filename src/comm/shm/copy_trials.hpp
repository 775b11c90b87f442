#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace shoal::comm {

/// Learns whether staging or the kernel copies faster, for calls of one kind and about one size. That depends on the
/// caches that the ranks' cores share, on what the kernel takes to pin a page, and on who else wants the cores. These
/// can change, so every so often a few calls try both again. Each way gets a run of calls, because it shows its speed
/// only once the caches hold what it uses, and no longer what the other way did.
class CopyTrials {
 public:
  static constexpr std::uint32_t kRun = 8;
  static constexpr std::uint32_t kPeriod = 512;

  CopyTrials() = default;
  explicit CopyTrials(std::uint32_t run) : run_(run) {}

  bool wants_kernel() const { return is_trial() ? calls_ >= run_ : kernel_ < staged_; }
  /// Whether the next call's time counts.
  bool is_trial() const { return calls_ < 2 * run_; }

  /// For each call that took one of the two ways.
  void record(bool by_kernel, double seconds_per_byte) {
    if (calls_ == 0) kernel_ = staged_ = kUnknown;
    double& best = by_kernel ? kernel_ : staged_;
    if (is_trial()) best = std::min(best, seconds_per_byte);
    calls_ = (calls_ + 1) % kPeriod;
  }

 private:
  static constexpr double kUnknown = std::numeric_limits<double>::infinity();

  std::uint32_t run_ = kRun;
  std::uint32_t calls_ = 0;
  double kernel_ = kUnknown;
  double staged_ = kUnknown;
};

/// The trials of one collective. All ranks pick the same entry for a call, so they try the same way at the same time.
class CopyTrialTable {
 public:
  /// The largest calls outgrow the caches, so short runs do for them.
  CopyTrialTable() {
    for (auto& by_size : trials_) by_size.back() = CopyTrials(2);
  }

  /// A `rooted` call has bytes from or for one rank only.
  CopyTrials& at(std::size_t bytes_per_peer, std::size_t chunk_bytes, bool rooted) {
    const std::size_t quadruplings = std::bit_width(4 * bytes_per_peer / chunk_bytes) / 2;
    return trials_[rooted ? 1 : 0][std::min(quadruplings, kSizes - 1)];
  }

 private:
  static constexpr std::size_t kSizes = 5;
  std::array<std::array<CopyTrials, kSizes>, 2> trials_;
};

}  // namespace shoal::comm
