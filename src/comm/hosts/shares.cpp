#include "comm/hosts/shares.hpp"

#include <algorithm>
#include <numeric>

namespace shoal::comm {
namespace {

/// The largest block that keeps what a host receives within `limit`: the block from every other host, and the totals
/// of what it has delegated.
std::size_t largest_block(std::size_t owned, std::size_t others, std::size_t limit) {
  return others * owned <= limit ? limit / others : (limit - owned) / (others - 1);
}

}  // namespace

void Shares::plan(std::span<const std::size_t> owned, bool may_delegate) {
  kept_.assign(owned.begin(), owned.end());
  delegations_.clear();
  const std::size_t others = owned.size() - 1;
  const std::size_t total = std::reduce(owned.begin(), owned.end());
  const auto [least, most] = std::ranges::minmax(owned);
  // The host that owns least sends all the rest, whatever is delegated. A few percent more are not worth another hop.
  std::size_t limit = total - least;
  if (!may_delegate || others * most <= limit + limit / 32) return;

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
      delegations_.push_back({owner, helper, begin, count});
      begin += count;
      room -= count;
    }
  }
}

void Shares::add_block(ExtentLists& lists, int host, const ExtentLists& owned, std::size_t size, int except) const {
  if (host != except) add_delegation(lists, {.owner = host, .count = kept_[host]}, owned, size);
  for (const Delegation& delegation : std::ranges::equal_range(delegations_, host, {}, &Delegation::helper)) {
    if (delegation.owner != except) add_delegation(lists, delegation, owned, size);
  }
}

void Shares::add_delegation(ExtentLists& lists, const Delegation& delegation, const ExtentLists& owned,
                            std::size_t size) {
  Cursor cursor(owned[delegation.owner]);
  cursor.skip(delegation.begin * size);
  lists.add(cursor, delegation.count * size);
}

}  // namespace shoal::comm
