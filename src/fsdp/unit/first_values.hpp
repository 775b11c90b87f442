#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fsdp/runtime/unit_groups.hpp"

// How the ranks come to start from the same values. Nothing here writes to the tensors that it is given: they may lie
// in a read-only mapping, or in a state dict that the caller still needs.
namespace shoal::fsdp {

class ShardStore;

/// The first rank of a mesh on which a tensor is not on the meta device, if any. Ranks count shards first.
using Source = std::optional<int>;

/// A collective, with as many tensors on each rank.
std::vector<Source> find_sources(std::span<const at::Tensor> tensors, const UnitGroups& mesh, c10::Device device);

/// A collective. Gives each rank its part of the `whole` that `source` has, in its block.
void distribute(const ShardStore& store, std::size_t parameter, const at::Tensor& whole, int source,
                const UnitGroups& mesh, c10::Device device);

/// A collective. Compares all the bytes of dense tensors that every rank holds whole, and returns those that this rank
/// should hold. Where they differ, `replace` gives it a new tensor with the source's values; otherwise that throws
/// std::invalid_argument, which takes them for buffers. Meta tensors differ from none, but are replaced too.
/// With `chosen`, it compares only those that some rank has chosen.
std::vector<at::Tensor> agree_on_copies(std::vector<at::Tensor> tensors, const std::vector<std::string>& names,
                                        const UnitGroups& mesh, c10::Device device, bool replace,
                                        std::optional<std::vector<bool>> chosen = {});

}  // namespace shoal::fsdp
