#include "comm/faults/health.hpp"

#include <algorithm>
#include <utility>

#include "comm/net/wording.hpp"

namespace shoal::comm {

Health::Health(const Settings& settings, Monitor& monitor, MonitorSet& all_monitors, const Members& members)
    : settings_(settings), monitor_(monitor), all_monitors_(all_monitors), members_(members) {
  monitor_.open(members_.context, history_);
}

Health::~Health() { monitor_.close(members_.context); }

Error Health::fail(Fault fault) {
  const Fault standing = monitor_.publish({members_.context, history_.finished() + 1, std::move(fault)});

  failed_.store(true, std::memory_order_release);
  return standing.to_error();
}

void Health::refresh() {
  const std::uint64_t epoch = monitor_.epoch();
  if (std::exchange(news_epoch_, epoch) == epoch) return;
  news_ = monitor_.news_for(members_.context, members_.ranks);
  if (!news_.verdict && news_.absences.empty() && news_.halts.empty())
    quiet_epoch_.store(epoch, std::memory_order_relaxed);
}

std::optional<Error> Health::error() {
  const std::lock_guard lock(mutex_);
  refresh();
  const std::optional<Fault> fault = known_fault(news_, members_.names);
  return fault ? std::optional(fault->to_error()) : std::nullopt;
}

void Health::check_news(const Situation& situation) {
  throw_if_failed();
  std::unique_lock lock(mutex_);
  refresh();
  std::optional<Fault> obstacle = find_obstacle(news_, situation, members_.names, members_.permissive);
  lock.unlock();
  if (obstacle) throw fail(std::move(*obstacle));
}

std::optional<Error> Health::lost_peer(const Situation& situation) {
  if (monitor_.epoch() == quiet_epoch_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  refresh();
  const std::optional<Fault> fault = find_lost_peer(news_, situation, members_.names);
  return fault ? std::optional(fault->to_error()) : std::nullopt;
}

bool Health::has_halted_members() {
  const std::lock_guard lock(mutex_);
  refresh();
  return !news_.halts.empty();
}

void Health::resume() {
  if (failed_.load(std::memory_order_acquire)) return;
  halts_seen_.store(monitor_.halts(), std::memory_order_relaxed);
  monitor_.resume(members_.context);
}

void Health::note_raised(const Error& error) {
  if (error.kind() != ErrorKind::PeerLost) return;
  const bool relayed = std::ranges::find_first_of(members_.names, error.culprits()) == members_.names.end();
  all_monitors_.halt({error.kind(), error.what(), error.culprits()}, relayed);
}

void Health::note_wait_since(Instant start) {
  constexpr Milliseconds kDoubtAfter{300};
  if (history_.finished() == 0 && Clock::now() - start > kDoubtAfter && !claim_spread_.exchange(true))
    monitor_.spread_claim(members_.context);
}

void Health::while_blocked(std::optional<int> member) {
  if (failed_.load(std::memory_order_acquire)) return;
  const int awaited = member.value_or(awaited_.load(std::memory_order_relaxed));
  if (awaited != Situation::kAnyone) monitor_.note_blocked_on(members_.ranks[awaited]);
  if (settings_.interrupted()) fail(interruption(members_.my_name()));
}

std::optional<Health::Findings> Health::investigate() {
  std::optional<Monitor::Survey> survey = monitor_.survey(members_.context, members_.ranks);
  if (!survey || !survey->settled) return std::nullopt;
  Findings findings{std::move(survey->answers)};
  for (const auto& [rank, awaited] : survey->waits) findings.waits[settings_.names[rank]] = settings_.names[awaited];
  return findings;
}

}  // namespace shoal::comm
