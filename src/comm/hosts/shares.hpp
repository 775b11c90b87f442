#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/kernels/extents.hpp"

namespace shoal::comm {

/// Evens out a direct exchange between hosts that own unequal parts of the data.
///
/// A host receives each element of its block from every other host, so one that owns much would be the bottleneck: the
/// root of a reduce most of all. It therefore *delegates* the end of what it owns to *helpers*, which add that to their
/// blocks and hand the totals back. In a gather it sends them the delegations first, and they spread them. No link then
/// carries more than the whole data once.
class Shares {
 public:
  struct Delegation {
    int owner = 0;
    int helper = 0;
    std::size_t begin = 0;  ///< Within what the owner owns.
    std::size_t count = 0;
  };

  /// `owned` counts each host's elements. Without `may_delegate`, each host's block is just what it owns.
  void plan(std::span<const std::size_t> owned, bool may_delegate);

  /// A host's block is the beginning of what it owns, then its delegations from others.
  std::size_t kept_by(int host) const { return kept_[host]; }
  /// In the order of both owners and helpers.
  const std::vector<Delegation>& delegations() const { return delegations_; }

  /// Adds a block to the last of `lists`. `owned` has each host's elements, of `size` bytes. What `except` owns is
  /// left out.
  void add_block(ExtentLists& lists, int host, const ExtentLists& owned, std::size_t size, int except = -1) const;
  static void add_delegation(ExtentLists& lists, const Delegation& delegation, const ExtentLists& owned,
                             std::size_t size);

 private:
  std::vector<std::size_t> kept_;
  std::vector<Delegation> delegations_;
};

}  // namespace shoal::comm
