#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fsdp/runtime/fork_guard.hpp"
#include "fsdp/runtime/unit_groups.hpp"
#include "fsdp/unit/block.hpp"
#include "fsdp/unit/first_values.hpp"
#include "fsdp/unit/layout.hpp"
#include "fsdp/unit/parameter.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

enum class Sharing : std::uint8_t {
  Private,  ///< A rank has memory for its own blocks.
  Alone,    ///< The same, but there is no shard group, so the blocks are the whole unit and compute can use them.
  Host,     ///< The ranks of a host map the whole unit, and each writes its own blocks. Untouched pages cost nothing.
};

/// The memory behind a unit's shards.
class ShardStore {
 public:
  /// A collective. The shards start as zeros, or on the meta device where a parameter has no source.
  ShardStore(std::span<const Parameter> parameters, std::span<const Source> sources, UnitGroups mesh,
             const UnitOptions& options, c10::Device device);

  const Layout& layout() const { return layout_; }
  std::vector<Shard>& shards() { return shards_; }
  const std::vector<Shard>& shards() const { return shards_; }
  /// See ModelAdapter::refresh.
  std::span<const void*> objects() { return objects_; }
  /// False if its parameters have codecs. The blocks are then empty.
  bool has_values() const { return has_values_; }
  Sharing sharing() const { return sharing_; }
  /// Where the shards are.
  c10::Device home() const { return home_; }
  c10::ScalarType dtype(std::size_t segment) const { return memory_[segment].scalar_type(); }
  c10::ScalarType compute_dtype(std::size_t segment) const;
  /// This rank's share of the segment, or with Sharing::Host all of it.
  const at::Tensor& memory(std::size_t segment) const { return memory_[segment]; }
  /// This rank's block of the piece, with its padding.
  const at::Tensor& block(std::size_t piece) const { return blocks_[piece].memory(); }
  /// This rank's elements of the parameter, in its block.
  at::Tensor owned(std::size_t parameter) const;

  /// The same elements in its shard, wherever that lies now, and in any shape.
  at::Tensor in_shard(std::size_t parameter) const;

  /// Unfilled memory where the shards are: pinned if they are offloaded.
  at::Tensor allocate_private(c10::IntArrayRef shape, c10::ScalarType dtype) const;
  /// Zeros for the whole segment, mapped as the shards are. With Sharing::Host, a collective.
  at::Tensor allocate_whole(std::size_t segment, c10::ScalarType dtype) const;

  /// This rank's elements of a whole parameter, as a vector.
  at::Tensor own_part(std::size_t parameter, const at::Tensor& whole) const;
  /// Keeps this rank's part of a whole parameter, in its block.
  void write(std::size_t parameter, const at::Tensor& whole) const;
  /// Must follow any write to the blocks.
  void update_shards() const;
  /// Does to a shard what an assignment to `.data` does: its aliases keep their values, and no longer follow it.
  void leave_aliases_behind(std::size_t piece);

  /// Zeros in the piece's block, for a shard on the meta device that is to be given memory. Undefined after release().
  at::Tensor blank_shard(std::size_t piece);

  /// For while a forward or a kept copy depends on the shards, since a write through `.data` moves no version counter.
  void watch_shards();
  /// Ends the watch, if there is one. Returns the first shard that has other values on this rank.
  std::optional<std::size_t> take_written_shard();

  /// For while other ranks may read the blocks between passes. A shard that is written leaves its block, and is
  /// watched.
  void guard();
  /// Once no rank reads them any more.
  void unguard();
  bool is_guarded() const { return guarded_; }

  /// Throws unless every shard has a shape and a device that its block can take.
  void check_shards() const;
  /// Whether some shard has another dtype or device than its block, or the blocks were released.
  bool needs_new_blocks() const;
  /// Whether some shard is another tensor than adopt() last saw.
  bool is_replaced() const;
  /// Whether every shard lies in its own block.
  bool holds_its_shards() const;
  /// Frees the blocks. The shards that lay in them get memory of their own. lay_out_again() must come before any pass.
  void release();
  /// A collective. Makes new blocks for the shards' dtypes.
  void lay_out_again();
  /// Makes the blocks hold the shards' values.
  void adopt();
  /// Whether the last adopt() had to copy a shard into its block.
  bool copied_shards() const { return copied_shards_; }
  const ShardIdentities& identities() const { return identities_; }

 private:
  void lay_out(std::span<const c10::ScalarType> dtypes);
  at::Tensor allocate_zeros(std::int64_t numel, c10::ScalarType dtype) const;
  at::Tensor allocate_shards(std::size_t segment, c10::ScalarType dtype) const;
  bool uses_group_memory() const;
  void guard_against_forks();
  void vacate(std::size_t piece);
  bool is_replaced(std::size_t piece) const;
  ShardIdentity identify(std::size_t piece) const;

  UnitGroups mesh_;
  bool flat_;
  bool has_values_;
  std::optional<c10::ScalarType> param_dtype_;
  c10::Device home_;
  bool pinned_;
  Sharing sharing_;
  std::vector<ParameterSpec> specs_;
  std::vector<bool> keeps_dtype_;
  Layout layout_;
  std::vector<at::Tensor> memory_;
  /// Ends before `memory_`.
  std::optional<ForkGuard> fork_guard_;
  std::vector<Block> blocks_;
  std::vector<Shard> shards_;
  std::vector<const void*> objects_;
  ShardIdentities identities_;
  bool copied_shards_ = false;
  bool watched_ = false;
  bool guarded_ = false;
  bool released_ = false;
};

/// The name of the first parameter in the shard.
const std::string& name_of(const Shard& shard);

}  // namespace shoal::fsdp
