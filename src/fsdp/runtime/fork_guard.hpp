#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace shoal::fsdp {

/// While it lives, some shared memory behaves across fork() as private memory does: the child sees it as it was at the
/// fork, and the child's writes stay its own.
///
/// The parent copies the memory as it forks, and the child maps that copy in its place. Children that are forked in a
/// row share one copy.
class ForkGuard {
 public:
  using Bytes = std::span<std::byte>;

  /// `own` is what the child gets a copy of. `others` are whole mappings, of which the child can only read the rest.
  ForkGuard(const std::vector<Bytes>& own, const std::vector<Bytes>& others);
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  /// Frees the parent's side of the copy: for when the memory is about to change.
  void drop_copy();

 private:
  struct Registry;
  static Registry& registry();

  void make_copy();
  void unmap_copy();
  void install_copy();

  /// Whole pages.
  std::vector<Bytes> own_;
  std::vector<Bytes> others_;
  /// Of `own_`, one after the other.
  Bytes copy_;
};

}  // namespace shoal::fsdp
