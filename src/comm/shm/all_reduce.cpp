// Cost, with n ranks and b bytes:
//   one step   a rank copies b in and reduces n b
//   pipelined  one step for each chunk of b, and one more; a rank copies b (n - 1) / n in and out, and reduces b
//   in place   as many steps, and two more; a rank reduces b and copies b (n - 1) / n
//
// In the last two, each chunk is cut into one slice for each rank. A rank reduces its slice of one chunk and fetches
// the others' slices of the chunk before, so both are still in a cache.

#include "comm/choice.hpp"
#include "comm/shm/host.hpp"

namespace shoal::comm {
namespace {

class Slicing {
 public:
  Slicing(const HostChannel& channel, std::size_t total)
      : total_(total),
        slice_(
            std::min(channel.piece_bytes(channel.size()), round_up((total + channel.size() - 1) / channel.size(), 64))),
        chunk_(slice_ * channel.size()) {}

  std::size_t chunks() const { return (total_ + chunk_ - 1) / chunk_; }
  std::size_t chunk_bytes() const { return chunk_; }
  std::size_t in_chunk(int rank) const { return rank * slice_; }
  std::size_t offset(std::size_t chunk, int rank) const { return std::min(total_, chunk * chunk_ + in_chunk(rank)); }
  std::size_t bytes(std::size_t chunk, int rank) const { return clip(total_, offset(chunk, rank), slice_); }

 private:
  std::size_t total_;
  std::size_t slice_;
  std::size_t chunk_;
};

void reduce_pointers(Host& host, const Formula& formula, const double* factors, std::byte* output, std::byte* mirror,
                     std::size_t bytes) {
  reduce(host.kernels.plain(), formula,
         {host.pointers.data(), host.channel.size(), factors, output, mirror, bytes / size_of(formula.input)});
}

void reduce_in_one_step(Host& host, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted) {
  HostChannel& channel = host.channel;
  if (channel.size() > 1 && input.bytes > 0)
    host.kernels.plain().copy(channel.outbox(input.bytes), input.data, input.bytes);
  channel.step(watch, 0, weighted.premultiply);
  for (int peer = 0; peer < channel.size(); ++peer) {
    host.pointers[peer] = peer == channel.rank() ? input.data : channel.inbox(peer, input.bytes);
  }
  reduce_pointers(host, weighted.formula, channel.factors(), output.data, nullptr, input.bytes);
}

// A payload has the layout of a chunk. It holds this rank's input for the peers' slices of one chunk and, in this
// rank's own slice, the result of the chunk before.
void reduce_pipelined(Host& host, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted) {
  HostChannel& channel = host.channel;
  const int me = channel.rank();
  const auto copy = host.kernels.plain().copy;
  const Slicing slicing(channel, input.bytes);
  const std::size_t payload = slicing.chunk_bytes();
  for (std::size_t chunk = 0; chunk <= slicing.chunks(); ++chunk) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer == me) continue;
      copy(channel.outbox(payload) + slicing.in_chunk(peer), input.data + slicing.offset(chunk, peer),
           slicing.bytes(chunk, peer));
    }
    channel.step(watch, 0, weighted.premultiply);
    for (int peer = 0; peer < channel.size(); ++peer) {
      host.pointers[peer] =
          peer == me ? input.data + slicing.offset(chunk, me) : channel.inbox(peer, payload) + slicing.in_chunk(me);
      if (peer == me || chunk == 0) continue;
      copy(output.data + slicing.offset(chunk - 1, peer), channel.inbox(peer, payload) + slicing.in_chunk(peer),
           slicing.bytes(chunk - 1, peer));
    }
    reduce_pointers(host, weighted.formula, channel.factors(), output.data + slicing.offset(chunk, me),
                    channel.outbox(payload) + slicing.in_chunk(me), slicing.bytes(chunk, me));
  }
}

bool try_reduce_in_place(Host& host, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted) {
  HostChannel& channel = host.channel;
  const int me = channel.rank();
  host.exposed.clear();
  host.exposed.open();
  host.exposed.add(input);
  host.exposed.add(output);
  if (host.peers.expose(watch, host.exposed, Reach::Mapped, weighted.premultiply) == Reach::None) return false;
  host.seen.clear();
  for (int peer = 0; peer < channel.size(); ++peer) host.peers.add_list(host.seen, peer, 0);

  const Slicing slicing(channel, input.bytes);
  for (std::size_t chunk = 0; chunk < slicing.chunks(); ++chunk) {
    const std::size_t mine = slicing.offset(chunk, me);
    for (int peer = 0; peer < channel.size(); ++peer) host.pointers[peer] = host.seen[peer][0].data + mine;
    reduce_pointers(host, weighted.formula, channel.factors(), output.data + mine, nullptr, slicing.bytes(chunk, me));
    // After this step a peer no longer reads its slice of this rank's input, which may be the output as well.
    channel.step(watch, 0, weighted.premultiply);
    for (int peer = 0; peer < channel.size(); ++peer) {
      const std::size_t theirs = slicing.offset(chunk, peer);
      if (peer != me)
        host.kernels.plain().copy(output.data + theirs, host.seen[peer][1].data + theirs, slicing.bytes(chunk, peer));
    }
  }
  return host.peers.release(watch);
}

}  // namespace

void all_reduce(Host& host, Watch& watch, Extent input, Extent output, const WeightedFormula& weighted) {
  const int size = host.channel.size();
  host.pointers.resize(size);
  if (all_reduce_in_one_step(input.bytes, size, host.chunk_bytes)) {
    reduce_in_one_step(host, watch, input, output, weighted);
  } else if (!all_reduce_in_place(input.bytes, size, host.chunk_bytes) ||
             !try_reduce_in_place(host, watch, input, output, weighted)) {
    reduce_pipelined(host, watch, input, output, weighted);
  }
}

}  // namespace shoal::comm
