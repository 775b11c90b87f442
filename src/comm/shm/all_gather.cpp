// Cost, with n ranks and b bytes from each:
//   staged    one step for each chunk of b; a rank copies b in and n b out
//   in place  two steps; a rank copies n b

#include "comm/choice.hpp"
#include "comm/shm/host.hpp"

namespace shoal::comm {
namespace {

void gather_staged(Host& host, Watch& watch, ExtentList input, const ExtentLists& outputs, bool non_temporal) {
  HostChannel& channel = host.channel;
  const std::size_t longest = outputs.longest();
  const std::size_t piece = std::min(longest, host.chunk_bytes);
  host.rewind(outputs);
  Cursor source(input);
  std::size_t offset = 0;
  do {
    Cursor again = source;
    host.kernels.pack(channel.outbox(piece), source, piece);
    channel.step(watch);
    // This rank's own piece is still in its cache, so it goes first.
    host.kernels.copy(host.cursors[channel.rank()], again, piece, non_temporal);
    for (int distance = 1; distance < channel.size(); ++distance) {
      const int peer = (channel.rank() + distance) % channel.size();
      host.kernels.unpack(host.cursors[peer], channel.inbox(peer, piece), piece, non_temporal);
    }
    offset += piece;
  } while (offset < longest);
}

bool gather_in_place(Host& host, Watch& watch, Reach reach, ExtentList input, const ExtentLists& outputs,
                     bool non_temporal) {
  const HostChannel& channel = host.channel;
  bool succeeded = true;
  for (int distance = 1; distance < channel.size(); ++distance) {
    const int peer = (channel.rank() + distance) % channel.size();
    host.seen.clear();
    host.peers.add_list(host.seen, peer, 0);
    if (reach == Reach::Mapped) {
      host.kernels.copy(outputs[peer], host.seen[0], non_temporal);
    } else {
      succeeded = succeeded && host.peers.read(peer, host.seen[0], outputs[peer]);
    }
  }
  host.kernels.copy(outputs[channel.rank()], input, non_temporal);
  return host.peers.release(watch, succeeded);
}

}  // namespace

void all_gather(Host& host, Watch& watch, ExtentList input, const ExtentLists& outputs) {
  const int size = host.channel.size();
  const std::size_t longest = outputs.longest();
  const std::size_t total = bytes_in(outputs.all());
  const bool non_temporal = bypasses_cache(total, size, host.chunk_bytes);
  if (size == 1) return host.kernels.copy(outputs[0], input, non_temporal);
  const auto staged = [&] { gather_staged(host, watch, input, outputs, non_temporal); };
  if (!worth_reading_in_place(longest, host.chunk_bytes)) return staged();

  host.exposed.clear();
  host.exposed.open().add(input);
  CopyTrials& trials = host.gather_trials.at(longest, host.chunk_bytes, longest == total);
  take_best_way(
      host, watch, host.exposed, longest, 1.0, kernel_may_copy(longest, host.chunk_bytes) ? &trials : nullptr,
      [&](Reach reach) { return gather_in_place(host, watch, reach, input, outputs, non_temporal); }, staged);
}

}  // namespace shoal::comm
