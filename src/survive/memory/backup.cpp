#include "survive/memory/backup.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace shoal::survival {
namespace {

constexpr int kContentsTag = 1;
constexpr int kSectionsTag = 2;

comm::Block sections_of(const Record& record) {
  return {record.at(Record::kHeaderBytes), static_cast<std::size_t>(record.contents().bytes - Record::kHeaderBytes)};
}

}  // namespace

std::vector<int> choose_buddies(const std::vector<std::string>& hosts) {
  std::vector<std::vector<int>> ranks_by_host;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    const auto same = std::ranges::find(ranks_by_host, hosts[rank], [&](const auto& ranks) { return hosts[ranks[0]]; });
    (same == ranks_by_host.end() ? ranks_by_host.emplace_back() : *same).push_back(rank);
  }
  if (ranks_by_host.size() < 2) return {};
  std::vector<int> buddies(hosts.size());
  for (std::size_t host = 0; host < ranks_by_host.size(); ++host) {
    const std::vector<int>& next = ranks_by_host[(host + 1) % ranks_by_host.size()];
    for (std::size_t position = 0; position < ranks_by_host[host].size(); ++position) {
      buddies[ranks_by_host[host][position]] = next[position % next.size()];
    }
  }
  return buddies;
}

std::vector<int> choose_staying_buddies(const std::vector<std::string>& hosts, const std::vector<bool>& leaving) {
  std::set<std::string> left;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    if (leaving[rank]) left.insert(hosts[rank]);
  }
  std::vector<int> staying;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (!left.contains(hosts[rank])) staying.push_back(rank);
  }
  std::vector<int> buddies;
  for (std::size_t rank = 0, taken = 0; rank < hosts.size() && !staying.empty(); ++rank)
    buddies.push_back(left.contains(hosts[rank]) ? staying[taken++ % staying.size()] : -1);
  return buddies;
}

Backup::Backup(Recorder& recorder, const std::vector<int>& buddies, int rank) : recorder_(recorder) {
  for (int other = 0; other < std::ssize(buddies); ++other) {
    if (other == rank) buddy_ = buddies[other];
    if (buddies[other] == rank) copies_[other] = {};
  }
}

void Backup::start(comm::Communicator& group) {
  constexpr auto kByte = comm::DataType::Byte;
  turn_ = 1 - turn_;
  if (has_buddy()) {
    recorder_.write_whole(own_.at(turn_));
    const Record own = own_.at(turn_).value();
    own.header().state = RecordState::Committed;
    const comm::Block sections = sections_of(own);
    const auto keep = [own](const comm::Outcome& /*outcome*/) {};
    transfers_.push_back(
        group.send({&own.contents(), sizeof(Record::Contents)}, kByte, buddy_, kContentsTag, {}, keep));
    transfers_.push_back(group.send({sections.data, sections.count}, kByte, buddy_, kSectionsTag, {}, keep));
  }

  for (auto& [owner, turns] : copies_) {
    Record::Contents contents;
    group.receive({&contents, sizeof contents}, kByte, owner, kContentsTag).wait();
    recorder_.make_room(turns.at(turn_), contents.bytes);
    const Record copy = turns.at(turn_).value();
    copy.contents() = contents;
    const auto seal = [copy](const comm::Outcome& outcome) {
      if (!outcome.error) copy.header().state = RecordState::Committed;
    };
    transfers_.push_back(group.receive(sections_of(copy), kByte, owner, kSectionsTag, {}, seal));
  }
}

void Backup::finish() {
  for (const comm::Request& transfer : std::exchange(transfers_, {})) transfer.wait();
}

}  // namespace shoal::survival
