#include "comm/shm/peer_memory.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>

namespace shoal::comm {
namespace {

// The bits of an exposure's note.
constexpr std::uint32_t kInArena = 1;   // The payload describes the lists, which all lie in the arena.
constexpr std::uint32_t kByKernel = 2;  // It describes them, and this rank would have the kernel copy.
constexpr std::uint32_t kGrown = 4;     // Files of the arena's segments have just been sent.
constexpr int kSegmentsShift = 8;       // The rest counts the segments sent so far.

// An exposure is a row of words: for each list the position of its first extent, and one more for the end; then each
// extent's address, size, segment and offset in that.
constexpr std::size_t kWordsPerExtent = 4;

struct Probe {
  pid_t pid;
  const void* address;  // Of `token`, in its owner's process.
  std::uint64_t token;
};

}  // namespace

PeerMemory::PeerMemory(Watch& watch, HostChannel& channel, const Arena& arena)
    : channel_(channel), arena_(arena), peers_(channel.size()) {
  if (channel.size() == 1) return;
  // In another PID namespace the same number is another process, so the probe must find a random token.
  Probe mine{getpid(), channel.outbox(sizeof mine) + offsetof(Probe, token), 0};
  fill_random(&mine.token, sizeof mine.token);
  std::memcpy(channel.outbox(sizeof mine), &mine, sizeof mine);
  channel.step(watch);
  bool readable = true;
  for (int peer = 0; peer < channel.size(); ++peer) {
    Probe theirs{};
    std::memcpy(&theirs, channel.inbox(peer, sizeof theirs), sizeof theirs);
    peers_[peer].pid = theirs.pid;
    std::uint64_t token = 0;
    const Extent from{static_cast<std::byte*>(const_cast<void*>(theirs.address)), sizeof token};
    const Extent to{reinterpret_cast<std::byte*>(&token), sizeof token};
    readable = readable && read(peer, {&from, 1}, {&to, 1}) && token == theirs.token;
  }
  kernel_works_ = all_agree(watch, readable);
}

bool PeerMemory::all_agree(Watch& watch, bool mine, double factor) {
  channel_.step(watch, mine ? 1 : 0, factor);
  for (int peer = 0; peer < channel_.size(); ++peer) {
    if (channel_.note(peer) == 0) return false;
  }
  return true;
}

bool PeerMemory::write_exposure(const ExtentLists& mine) const {
  std::size_t position = mine.size() + 1;
  if ((position + kWordsPerExtent * mine.all().size()) * sizeof(std::uint64_t) > channel_.capacity()) return false;
  auto* words = reinterpret_cast<std::uint64_t*>(channel_.outbox(channel_.capacity()));
  for (int index = 0; index < mine.size(); ++index) {
    words[index] = position;
    for (const Extent& extent : mine[index]) {
      const Arena::Place place = arena_.locate(extent.data, extent.bytes).value_or(Arena::Place{});
      words[position++] = reinterpret_cast<std::uintptr_t>(extent.data);
      words[position++] = extent.bytes;
      words[position++] = place.segment;
      words[position++] = place.offset;
    }
  }
  words[mine.size()] = position;
  return true;
}

Reach PeerMemory::expose(Watch& watch, const ExtentLists& mine, Reach least, double factor) {
  const bool kernel_wanted = least == Reach::Kernel && kernel_works_;
  const auto reachable = [&](const Extent& extent) { return !extent.data || arena_.locate(extent.data, extent.bytes); };
  const bool in_arena = arenas_work_ && std::ranges::all_of(mine.all(), reachable);
  std::uint32_t note = 0;
  if ((in_arena || kernel_wanted) && write_exposure(mine))
    note = (in_arena ? kInArena : 0) | (kernel_wanted ? kByKernel : 0);
  for (; in_arena && segments_sent_ < arena_.segments(); ++segments_sent_) {
    channel_.send_file(watch, segments_sent_, arena_.file(segments_sent_));
    note |= kGrown;
  }
  note |= segments_sent_ << kSegmentsShift;
  channel_.step(watch, note, factor);

  std::uint32_t all = note;
  std::uint32_t any = note;
  for (int peer = 0; peer < channel_.size(); ++peer) {
    all &= channel_.note(peer);
    any |= channel_.note(peer);
  }
  if ((any & kGrown) != 0) {
    map_new_segments(watch);
    return expose(watch, mine, least, factor);
  }
  reach_ = Reach::None;
  if ((all & kByKernel) != 0) reach_ = Reach::Kernel;
  if ((all & kInArena) != 0) reach_ = Reach::Mapped;
  return reach_;
}

void PeerMemory::map_new_segments(Watch& watch) {
  bool mapped = true;
  for (int peer = 0; peer < channel_.size(); ++peer) {
    auto& segments = peers_[peer].segments;
    try {
      while (peer != channel_.rank() && segments.size() < channel_.note(peer) >> kSegmentsShift) {
        segments.push_back(Mapping::of(channel_.take_file(watch, peer, segments.size())));
      }
    } catch (const std::system_error&) {
      mapped = false;  // A limit on address space, most likely. Staging still works.
    }
  }
  arenas_work_ = all_agree(watch, mapped);
}

void PeerMemory::add_list(ExtentLists& into, int peer, int index) const {
  const auto* words = reinterpret_cast<const std::uint64_t*>(channel_.inbox(peer, channel_.capacity()));
  into.open();
  for (std::size_t at = words[index]; at < words[index + 1]; at += kWordsPerExtent) {
    auto* data = reinterpret_cast<std::byte*>(words[at]);  // NOLINT(performance-no-int-to-ptr)
    if (data && reach_ == Reach::Mapped && peer != channel_.rank())
      data = peers_[peer].segments[words[at + 2]]->data() + words[at + 3];
    into.add({data, words[at + 1]});
  }
}

bool PeerMemory::read(int peer, ExtentList from, ExtentList to) const {
  constexpr std::size_t kMostBytes = std::size_t{1} << 30;  // The kernel stops short of 2 GiB.
  Cursor source(from);
  Cursor target(to);
  for (std::size_t left = bytes_in(from); left > 0;) {
    std::array<iovec, 32> remote{};
    std::array<iovec, 32> local{};
    std::size_t count = 0;
    std::size_t bytes = 0;
    while (count < remote.size() && bytes < kMostBytes && left > 0) {
      const Extent piece = target.take(source.peek(kMostBytes - bytes).bytes);
      std::byte* theirs = source.take(piece.bytes).data;
      left -= piece.bytes;
      if (!theirs) {
        std::memset(piece.data, 0, piece.bytes);
        continue;
      }
      remote[count] = {theirs, piece.bytes};
      local[count++] = {piece.data, piece.bytes};
      bytes += piece.bytes;
    }
    if (process_vm_readv(peers_[peer].pid, local.data(), count, remote.data(), count, 0) != static_cast<ssize_t>(bytes))
      return false;
  }
  return true;
}

bool PeerMemory::release(Watch& watch, bool succeeded, double factor) {
  const bool all_succeeded = all_agree(watch, succeeded, factor);
  channel_.confirm_reads(watch);
  kernel_works_ = kernel_works_ && all_succeeded;
  return all_succeeded;
}

}  // namespace shoal::comm
