// Cost, with n ranks and at most b bytes for each pair: one step for each chunk of n b; a rank copies what it sends in,
// and what it receives out.

#include "comm/shm/host.hpp"

namespace shoal::comm {

void all_to_all(Host& host, Watch& watch, const ByteStreams& inputs, const ByteStreams& outputs, std::size_t longest) {
  HostChannel& channel = host.channel;
  const int me = channel.rank();
  const std::size_t piece = std::min(longest, channel.piece_bytes(channel.size()));
  const std::size_t payload = piece * channel.size();
  host.rewind(inputs);
  std::vector<Cursor> targets;
  targets.reserve(channel.size());
  for (int peer = 0; peer < channel.size(); ++peer) targets.emplace_back(outputs[peer]);

  std::size_t offset = 0;
  do {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me) host.kernels.pack(channel.outbox(payload) + peer * piece, host.cursors[peer], piece);
    }
    channel.step(watch);
    host.kernels.copy(targets[me], host.cursors[me], piece);
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me) host.kernels.unpack(targets[peer], channel.inbox(peer, payload) + me * piece, piece);
    }
    offset += piece;
  } while (offset < longest);
}

}  // namespace shoal::comm
