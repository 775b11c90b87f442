#include "comm/shm/host_channel.hpp"

#include <algorithm>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "comm/hash.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {
namespace {

Attachments::Tag attachment_tag(const Watch& watch, int member, std::uint64_t key) {
  const Members& members = watch.health().members();
  return {members.ranks[member], members.context, Hash().add(watch.signature().number).add(key).value()};
}

}  // namespace

HostChannel::HostChannel(Watch& watch, Attachments& attachments, std::vector<int> members)
    : history_(watch.health().history()),
      attachments_(attachments),
      members_(std::move(members)),
      rank_(static_cast<int>(std::ranges::find(members_, watch.health().members().me) - members_.begin())),
      size_(static_cast<int>(members_.size())),
      chunk_bytes_(watch.health().settings().chunk_bytes),
      capacity_(std::max({chunk_bytes_, std::size_t{64} * size_, std::size_t{4096}})),
      factors_(size_, 1.0) {
  if (size_ == 1) return;
  memory_ = map_together(watch, "shoal-group", size_ * (sizeof(RankState) + 2 * (128 + round_up(capacity_, 128))));
  base_ = memory_->data();
  enter(watch.signature().number);
  history_.set_witness([this](std::uint64_t call) {
    std::vector<int> entered;
    for (int peer = 0; peer < size_; ++peer) {
      if (state_of(peer).entered.load(std::memory_order_relaxed) >= call) entered.push_back(members_[peer]);
    }
    return entered;
  });
}

HostChannel::~HostChannel() { history_.set_witness({}); }

bool HostChannel::all_have_entered(std::uint64_t call) const {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && state_of(peer).entered.load(std::memory_order_relaxed) < call) return false;
  }
  return true;
}

void HostChannel::post(const Watch& watch, std::uint32_t note, double factor) {
  watch.health().throw_if_failed();
  my_note_ = note;
  factors_[rank_] = factor;
  if (size_ == 1) return;
  Slot& mine = slot(rank_, ++step_);
  mine.note = note;
  mine.signature = watch.digest();
  mine.factor = factor;
  // Sequential consistency here and in wait_for: either the sleeper sees the flag, or this rank sees the sleeper.
  mine.flag.exchange(step_);
  if (state_of(rank_).sleepers.load() != 0) futex_wake_all(mine.flag);
}

void HostChannel::wait(Watch& watch) {
  any_factor_ = factors_[rank_] != 1.0;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const Slot& theirs = slot(peer, step_);
    if (theirs.flag.load(std::memory_order_acquire) != step_) wait_for(watch, peer);
    if (theirs.signature != watch.digest()) watch.report_mismatch(members_[peer]);
    factors_[peer] = theirs.factor;
    any_factor_ = any_factor_ || theirs.factor != 1.0;
  }
}

void HostChannel::wait_for(Watch& watch, int peer) const {
  const std::atomic<std::uint32_t>& flag = slot(peer, step_).flag;
  Backoff backoff(watch, Backoff::kForFlags);
  while (flag.load(std::memory_order_acquire) != step_) {
    if (backoff.linger()) continue;
    watch.check(members_[peer], backoff.since());
    state_of(peer).sleepers.fetch_add(1);
    if (const std::uint32_t seen = flag.load(); seen != step_) futex_wait(flag, seen, kNap);
    state_of(peer).sleepers.fetch_sub(1);
  }
}

void HostChannel::withdraw(std::uint64_t call) const {
  // An exchange keeps the caller's later writes to its buffers from moving ahead of this one.
  if (size_ > 1) state_of(rank_).withdrawn.exchange(call);
}

void HostChannel::confirm_reads(Watch& watch) const {
  for (int peer = 0; peer < size_; ++peer) {
    if (state_of(peer).withdrawn.load() == watch.signature().number) watch.await_verdict(members_[peer]);
  }
}

void HostChannel::send_file(Watch& watch, std::uint64_t key, const Descriptor& file) const {
  const Instant since = Clock::now();
  for (const int member : members_) {
    if (member == members_[rank_]) continue;
    while (!attachments_.try_send(attachment_tag(watch, member, key), file)) {
      watch.check(member, since);
      std::this_thread::sleep_for(kNap);
    }
  }
}

Descriptor HostChannel::take_file(Watch& watch, int peer, std::uint64_t key) const {
  const Attachments::Tag tag = attachment_tag(watch, members_[peer], key);
  for (const Instant since = Clock::now();; watch.check(members_[peer], since)) {
    if (auto file = attachments_.take(tag, kNap)) return std::move(*file);
  }
}

std::shared_ptr<Mapping> HostChannel::map_together(Watch& watch, const char* purpose, std::size_t bytes) const {
  const std::uint64_t key = Hash().add(std::string_view(purpose)).value();
  const Descriptor file = rank_ == 0 ? make_memory_file(purpose, bytes) : take_file(watch, 0, key);
  if (!file) throw std::system_error(EMFILE, std::generic_category(), "receiving shared memory");
  if (rank_ == 0) send_file(watch, key, file);
  return Mapping::of(file, /*keeps_file=*/true);
}

}  // namespace shoal::comm
