#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "fsdp/runtime/mesh.hpp"
#include "fsdp/unit/layout.hpp"
#include "fsdp/unit/unit.hpp"
#include "shoal/fsdp/options.hpp"
#include "shoal/fsdp/shard.hpp"

namespace shoal::fsdp {

enum class Sharing : std::uint8_t {
  Private,  ///< A rank has memory for its own blocks.
  Alone,    ///< The same, but there is no shard group, so the blocks are the whole unit and compute can use them.
  Host,     ///< All ranks map the whole unit, and each writes its own blocks of it.
};

enum class Adoption : std::uint8_t { Nothing, Moved, Retyped };

/// The memory behind a unit's shards.
class ShardStore {
 public:
  /// A collective. The shards start as zeros, or on the meta device where a parameter is.
  ShardStore(std::span<const Parameter> parameters, Mesh mesh, const UnitOptions& options, c10::Device device);

  const Layout& layout() const { return layout_; }
  std::vector<Shard>& shards() { return shards_; }
  Sharing sharing() const { return sharing_; }
  /// Where the shards are.
  c10::Device home() const { return home_; }
  c10::ScalarType dtype(std::size_t segment) const { return memory_[segment].scalar_type(); }
  c10::ScalarType compute_dtype(std::size_t segment) const;
  /// This rank's share of the segment, or with Sharing::Host all of it.
  const at::Tensor& memory(std::size_t segment) const { return memory_[segment]; }
  /// This rank's block of the piece, with its padding.
  const at::Tensor& block(std::size_t piece) const { return blocks_[piece]; }
  /// This rank's elements of the parameter.
  at::Tensor owned(std::size_t parameter) const;

  /// Zeros where the shards are: pinned if they are offloaded.
  at::Tensor allocate_private(c10::IntArrayRef shape, c10::ScalarType dtype) const;
  /// Zeros for the whole segment, mapped as the shards are. With Sharing::Host, a collective.
  at::Tensor allocate_whole(std::size_t segment, c10::ScalarType dtype) const;

  /// Keeps this rank's part of a whole parameter.
  void write(std::size_t parameter, const at::Tensor& whole) const;
  /// Gives memory to the shards on the meta device.
  void materialize();
  /// Copies in, and re-points, the shards that have moved. If any has a new dtype, it lays the unit out again, which
  /// is a collective.
  Adoption adopt();

 private:
  void lay_out(std::span<const c10::ScalarType> dtypes);
  at::Tensor allocate_shards(std::size_t segment, c10::ScalarType dtype) const;
  void check(std::size_t piece) const;
  void point_at_block(std::size_t piece);

  Mesh mesh_;
  bool flat_;
  std::optional<c10::ScalarType> param_dtype_;
  c10::Device home_;
  bool pinned_;
  Sharing sharing_;
  std::vector<ParameterSpec> specs_;
  std::vector<bool> keeps_dtype_;
  Layout layout_;
  std::vector<at::Tensor> memory_;
  std::vector<at::Tensor> blocks_;
  std::vector<std::vector<std::int64_t>> shard_shapes_;
  std::vector<Shard> shards_;
};

/// The name of the first parameter in the shard.
const std::string& name_of(const Shard& shard);

}  // namespace shoal::fsdp
