#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/kernels/extents.hpp"
#include "comm/shm/arena.hpp"
#include "comm/shm/host_channel.hpp"

namespace shoal::comm {

/// How the ranks of a host can get at each other's buffers without staging, worst first.
enum class Reach : std::uint8_t {
  None,
  Kernel,  ///< By process_vm_readv, which can copy but not reduce.
  Mapped,  ///< By plain loads, because the buffers are in arenas.
};

/// Lets the ranks of a host read each other's buffers in place. No rank ever writes to another's.
class PeerMemory {
 public:
  /// Takes two steps to find out whether the kernel lets all ranks read each other.
  PeerMemory(Watch& watch, HostChannel& channel, const Arena& arena);

  /// A step in which each rank exposes its lists. Returns the reach that all have, or None if that is below any rank's
  /// `least`. `factor` is as in HostChannel::post.
  Reach expose(Watch& watch, const ExtentLists& mine, Reach least, double factor = 1.0);

  /// Adds to `into` a list that `peer` exposed, until the next step. With Mapped the addresses are this process's,
  /// and with Kernel they are the peer's.
  void add_list(ExtentLists& into, int peer, int index) const;

  /// Copies from a list of the peer's addresses. Returns false if the kernel refuses.
  bool read(int peer, ExtentList from, ExtentList to) const;

  /// The step after which ranks may change their buffers again. Returns whether all ranks' reads succeeded.
  bool release(Watch& watch, bool succeeded = true, double factor = 1.0);

 private:
  struct Peer {
    pid_t pid = 0;
    std::vector<std::shared_ptr<Mapping>> segments;
  };

  bool write_exposure(const ExtentLists& mine) const;
  bool all_agree(Watch& watch, bool mine, double factor = 1.0);
  void map_new_segments(Watch& watch);

  HostChannel& channel_;
  const Arena& arena_;
  std::vector<Peer> peers_;
  bool kernel_works_ = false;
  bool arenas_work_ = true;
  int segments_sent_ = 0;
  Reach reach_ = Reach::None;
};

}  // namespace shoal::comm
