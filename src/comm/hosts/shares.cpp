#include "comm/hosts/shares.hpp"

#include <algorithm>
#include <numeric>

namespace shoal::comm {
namespace {

/// The largest block that keeps what a host receives within `limit`: the block from every other host, and the totals
/// of what it has lent.
std::size_t largest_block(std::size_t owned, std::size_t others, std::size_t limit) {
  return others * owned <= limit ? limit / others : (limit - owned) / (others - 1);
}

}  // namespace

void Shares::plan(std::span<const std::size_t> owned, bool may_lend) {
  kept_.assign(owned.begin(), owned.end());
  loans_.clear();
  const std::size_t others = owned.size() - 1;
  const std::size_t total = std::reduce(owned.begin(), owned.end());
  const auto [least, most] = std::ranges::minmax(owned);
  // The host that owns least sends all the rest, whatever is lent. A few percent more are not worth another hop.
  std::size_t limit = total - least;
  if (!may_lend || others * most <= limit + limit / 32) return;

  const auto room_within = [&](std::size_t trial) {
    std::size_t room = 0;
    for (const std::size_t count : owned) room += largest_block(count, others, trial);
    return room;
  };
  for (std::size_t enough = others * most; limit < enough;) {
    const std::size_t middle = std::midpoint(limit, enough);
    if (room_within(middle) >= total) {
      enough = middle;
    } else {
      limit = middle + 1;
    }
  }

  int helper = -1;
  std::size_t room = 0;
  for (int owner = 0; owner < std::ssize(owned); ++owner) {
    kept_[owner] = std::min(owned[owner], largest_block(owned[owner], others, limit));
    for (std::size_t begin = kept_[owner]; begin < owned[owner];) {
      while (room == 0) {
        ++helper;
        room = clip(largest_block(owned[helper], others, limit), owned[helper], total);
      }
      const std::size_t count = std::min(room, owned[owner] - begin);
      loans_.push_back({owner, helper, begin, count});
      begin += count;
      room -= count;
    }
  }
}

void Shares::add_block(ByteStreams& streams, int host, const ByteStreams& owned, std::size_t size, int except) const {
  if (host != except) add_loan(streams, {.owner = host, .count = kept_[host]}, owned, size);
  for (const Loan& loan : std::ranges::equal_range(loans_, host, {}, &Loan::helper)) {
    if (loan.owner != except) add_loan(streams, loan, owned, size);
  }
}

void Shares::add_loan(ByteStreams& streams, const Loan& loan, const ByteStreams& owned, std::size_t size) {
  Cursor cursor(owned[loan.owner]);
  cursor.skip(loan.begin * size);
  streams.add(cursor, loan.count * size);
}

}  // namespace shoal::comm
