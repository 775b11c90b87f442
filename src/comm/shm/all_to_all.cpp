// Cost, with n ranks and at most b bytes for each pair: one step for each chunk of (n - 1) b; a rank copies what it
// sends in, and what it receives out.

#include "comm/choice.hpp"
#include "comm/shm/host.hpp"

namespace shoal::comm {

void all_to_all(Host& host, Watch& watch, const ExtentLists& inputs, const ExtentLists& outputs, std::size_t longest) {
  HostChannel& channel = host.channel;
  const int me = channel.rank();
  const int peers = std::max(channel.size() - 1, 1);
  const std::size_t piece = std::min(longest, channel.piece_bytes(peers));
  const std::size_t payload = piece * peers;
  const bool non_temporal =
      bypasses_cache(bytes_in(inputs.all()) + bytes_in(outputs.all()), channel.size(), host.chunk_bytes);
  host.rewind(inputs);
  std::vector<Cursor> targets;
  targets.reserve(channel.size());
  for (int peer = 0; peer < channel.size(); ++peer) targets.emplace_back(outputs[peer]);

  std::size_t offset = 0;
  do {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me)
        host.kernels.pack(channel.outbox(payload) + piece * piece_index(me, peer), host.cursors[peer], piece);
    }
    channel.step(watch);
    host.kernels.copy(targets[me], host.cursors[me], piece, non_temporal);
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me)
        host.kernels.unpack(targets[peer], channel.inbox(peer, payload) + piece * piece_index(peer, me), piece,
                            non_temporal);
    }
    offset += piece;
  } while (offset < longest);
}

}  // namespace shoal::comm
