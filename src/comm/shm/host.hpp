#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "comm/kernels/extents.hpp"
#include "comm/os/clock.hpp"
#include "comm/shm/copy_trials.hpp"
#include "comm/shm/host_channel.hpp"
#include "comm/shm/peer_memory.hpp"

/// The collectives inside one host, one to a file. Each takes at least one step, and writes no output before it, so
/// each is also a barrier and a check of the call's signature. Ranks count within the host.
namespace shoal::comm {

/// Working memory, which only grows.
class Scratch {
 public:
  Extent take(std::size_t bytes) {
    if (bytes > bytes_.size()) bytes_ = std::vector<std::byte>(bytes);
    return {bytes_.data(), bytes};
  }

 private:
  std::vector<std::byte> bytes_;
};

struct Host {
  Host(Watch& watch, Attachments& attachments, const Arena& arena, std::vector<int> members)
      : channel(watch, attachments, std::move(members)),
        peers(watch, channel, arena),
        kernels(*watch.health().settings().kernels),
        chunk_bytes(watch.health().settings().chunk_bytes) {}

  /// Points `cursors` at the start of each of the lists.
  void rewind(const ExtentLists& lists) {
    cursors.resize(lists.size());
    for (int index = 0; index < lists.size(); ++index) cursors[index] = Cursor(lists[index]);
  }

  HostChannel channel;
  PeerMemory peers;
  ExtentKernels kernels;
  std::size_t chunk_bytes;
  CopyTrialTable gather_trials;
  CopyTrialTable scatter_trials;

  // Working space, kept so that a steady call allocates nothing.
  Scratch fetched;
  ExtentLists exposed;
  ExtentLists seen;
  std::vector<Cursor> cursors;
  std::vector<const std::byte*> pointers;
};

/// Where the piece for `receiver` lies in the payload of `sender`, which has none for itself.
inline std::size_t piece_index(int sender, int receiver) { return receiver < sender ? receiver : receiver - 1; }

/// Exposes `mine`, and moves up to `bytes` for each peer by `in_place(reach)`, or by `staged()` if there is no reach or
/// that returns false. Without `trials` the kernel is not used.
template <class InPlace, class Staged>
void take_best_way(Host& host, Watch& watch, const ExtentLists& mine, std::size_t bytes, double factor,
                   CopyTrials* trials, InPlace in_place, Staged staged) {
  const Reach least = trials && trials->wants_kernel() ? Reach::Kernel : Reach::Mapped;
  const Reach reach = host.peers.expose(watch, mine, least, factor);
  // The clock starts once all ranks are here.
  const bool timed = trials && trials->is_trial();
  const Instant start = timed ? Clock::now() : Instant();
  if (reach == Reach::None || !in_place(reach)) staged();
  if (!trials || reach == Reach::Mapped) return;
  const std::chrono::duration<double> spent = (timed ? Clock::now() : start) - start;
  trials->record(reach == Reach::Kernel, spent.count() / static_cast<double>(bytes));
}

/// A Formula, and the factor that multiplies this rank's input first.
struct WeightedFormula {
  Formula formula;
  double premultiply = 1.0;
};

/// `input` may be `outputs[rank]`. With all lists but one empty, this is a broadcast.
void all_gather(Host& host, Watch& watch, ExtentList input, const ExtentLists& outputs);

/// `output` may be `inputs[rank]`. With all lists but one empty, this is a reduce.
void reduce_scatter(Host& host, Watch& watch, const ExtentLists& inputs, ExtentList output,
                    const WeightedFormula& weighted);

/// `input` may be `output`, and has the same type.
void all_reduce(Host& host, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted);

/// All ranks give the same `longest`, which no list of any rank exceeds.
void all_to_all(Host& host, Watch& watch, const ExtentLists& inputs, const ExtentLists& outputs, std::size_t longest);

}  // namespace shoal::comm
