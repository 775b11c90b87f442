// Cost, with n ranks and b bytes for each:
//   staged    one step for each chunk of (n - 1) b; a rank copies (n - 1) b in and reduces n b
//   in place  two steps; a rank reduces n b
//   fetched   two steps; the kernel copies (n - 1) b to a rank, which reduces n b

#include "comm/choice.hpp"
#include "comm/shm/host.hpp"

namespace shoal::comm {
namespace {

void scatter_staged(Host& host, Watch& watch, const ExtentLists& inputs, Cursor output, const WeightedFormula& weighted,
                    bool non_temporal) {
  HostChannel& channel = host.channel;
  const int me = channel.rank();
  const std::size_t longest = inputs.longest();
  const std::size_t piece = std::min(longest, channel.piece_bytes(channel.size() - 1));
  const std::size_t payload = piece * (channel.size() - 1);
  host.rewind(inputs);
  std::size_t offset = 0;
  do {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me)
        host.kernels.pack(channel.outbox(payload) + piece * piece_index(me, peer), host.cursors[peer], piece);
    }
    channel.step(watch, 0, weighted.premultiply);

    const std::size_t bytes = clip(inputs.bytes(me), offset, piece);
    host.seen.clear();
    for (int peer = 0; peer < channel.size(); ++peer) {
      host.seen.open();
      if (peer == me) {
        host.seen.add(host.cursors[me], bytes);
      } else {
        host.seen.add({const_cast<std::byte*>(channel.inbox(peer, payload)) + piece * piece_index(peer, me), bytes});
      }
    }
    host.kernels.reduce(weighted.formula, host.seen, channel.factors(), output, non_temporal);
    offset += piece;
  } while (offset < longest);
}

/// Has the kernel copy the peers' lists for this rank, and points `host.seen` at the copies.
bool fetch(Host& host, const ExtentLists& inputs) {
  const int me = host.channel.rank();
  std::byte* space = host.fetched.take(inputs.bytes(me) * (inputs.size() - 1)).data;
  bool succeeded = true;
  for (int peer = 0; peer < inputs.size(); ++peer) {
    host.seen.open();
    if (peer == me) {
      host.seen.add(inputs[me]);
      continue;
    }
    host.exposed.clear();
    host.peers.add_list(host.exposed, peer, me);
    const Extent copy{space, inputs.bytes(me)};
    succeeded = succeeded && host.peers.read(peer, host.exposed[0], {&copy, 1});
    host.seen.add(copy);
    space += copy.bytes;
  }
  return succeeded;
}

bool scatter_in_place(Host& host, Watch& watch, Reach reach, const ExtentLists& inputs, Cursor output,
                      const WeightedFormula& weighted, bool non_temporal) {
  HostChannel& channel = host.channel;
  host.seen.clear();
  if (reach == Reach::Mapped) {
    for (int peer = 0; peer < channel.size(); ++peer) host.peers.add_list(host.seen, peer, channel.rank());
  } else if (!host.peers.release(watch, fetch(host, inputs), weighted.premultiply)) {
    return false;  // No output has been written, so staging can start afresh.
  }
  host.kernels.reduce(weighted.formula, host.seen, channel.factors(), output, non_temporal);
  return reach == Reach::Kernel || host.peers.release(watch);
}

}  // namespace

void reduce_scatter(Host& host, Watch& watch, const ExtentLists& inputs, ExtentList output,
                    const WeightedFormula& weighted) {
  const int size = host.channel.size();
  Cursor target(output);
  if (size == 1) {
    host.kernels.reduce(weighted.formula, inputs, weighted.premultiply == 1.0 ? nullptr : &weighted.premultiply,
                        target);
    return;
  }
  const std::size_t longest = inputs.longest();
  const std::size_t total = bytes_in(inputs.all());
  const bool non_temporal = bypasses_cache(longest, size, host.chunk_bytes);
  const auto staged = [&] { scatter_staged(host, watch, inputs, target, weighted, non_temporal); };
  if (!worth_reading_in_place(longest, host.chunk_bytes)) return staged();

  CopyTrials& trials = host.scatter_trials.at(longest, host.chunk_bytes, longest == total);
  take_best_way(
      host, watch, inputs, longest, weighted.premultiply,
      kernel_may_copy_to_reduce(longest, size, host.chunk_bytes) ? &trials : nullptr,
      [&](Reach reach) { return scatter_in_place(host, watch, reach, inputs, target, weighted, non_temporal); },
      staged);
}

}  // namespace shoal::comm
