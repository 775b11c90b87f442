#include "fsdp/unit/shard_store.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

bool may_share(const UnitOptions& options) {
  if (options.shared_weights) return *options.shared_weights;
  const char* variable = std::getenv("SHOAL_SHARED_WEIGHTS");
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty() || value == "0" || value == "1") return value != "0";
  throw std::invalid_argument(c10::str("SHOAL_SHARED_WEIGHTS must be 0 or 1, not '", value, "'."));
}

Sharing choose_sharing(const Mesh& mesh, const UnitOptions& options, c10::Device device) {
  const bool allowed = may_share(options);
  if (options.writes_weights || (options.offload && !device.is_cpu())) return Sharing::Private;
  if (!mesh.shard) return Sharing::Alone;
  const FastPaths* paths = fast_paths(*mesh.shard);
  return allowed && device.is_cpu() && paths != nullptr && paths->on_one_host() ? Sharing::Host : Sharing::Private;
}

int kind_of(c10::ScalarType dtype, bool keeps_dtype, bool frozen = false, bool meta = false) {
  return static_cast<int>(dtype) * 8 + (keeps_dtype ? 4 : 0) + (frozen ? 2 : 0) + (meta ? 1 : 0);
}

}  // namespace

const std::string& name_of(const Shard& shard) { return shard.slices.front().names.front(); }

ShardStore::ShardStore(std::span<const Parameter> parameters, Mesh mesh, const UnitOptions& options, c10::Device device)
    : mesh_(std::move(mesh)),
      flat_(!options.use_orig_params),
      param_dtype_(options.mixed_precision.param_dtype),
      home_(options.offload ? c10::Device(c10::kCPU) : device),
      pinned_(options.offload && options.pin_memory && !device.is_cpu()),
      sharing_(choose_sharing(mesh_, options, device)) {
  std::vector<c10::ScalarType> dtypes;
  for (const auto& [names, tensor, keep_dtype] : parameters) {
    // A flat shard has one requires_grad and one device, so frozen and meta parameters get their own.
    specs_.push_back(
        {tensor.sizes().vec(), kind_of(tensor.scalar_type(), keep_dtype, !tensor.requires_grad(), tensor.is_meta())});
    keeps_dtype_.push_back(keep_dtype);
    dtypes.push_back(tensor.scalar_type());
  }
  lay_out(dtypes);

  const int rank = mesh_.shard_rank();
  for (std::size_t index = 0; index < layout_.pieces.size(); ++index) {
    const Piece& piece = layout_.pieces[index];
    Shard shard{.local = isolate(blocks_[index], shard_shapes_[index]),
                .primary = mesh_.replica_rank() == 0 && (rank == 0 || !piece.copied())};
    for (const std::size_t parameter : piece.parameters) {
      const ElementRange range = layout_.owned(parameter, rank);
      shard.slices.push_back({parameters[parameter].names, specs_[parameter].shape, range.first, range.count,
                              layout_.offset_in_block(parameter, rank)});
      if (parameters[parameter].tensor.is_meta()) {
        shard.local = at::empty(shard_shapes_[index], shard.local.options().device(c10::kMeta));
      }
    }
    // The flag goes on a second handle: an adapter that wraps `local` needs it to stay out of autograd.
    shard.parameter = shard.local.detach().set_requires_grad(parameters[piece.parameters[0]].tensor.requires_grad());
    shards_.push_back(std::move(shard));
  }
}

void ShardStore::lay_out(std::span<const c10::ScalarType> dtypes) {
  // Flat pieces are the optimizer's tensors, so they stay as they were first made.
  for (std::size_t parameter = 0; parameter < specs_.size() && !flat_; ++parameter) {
    specs_[parameter].kind = kind_of(dtypes[parameter], keeps_dtype_[parameter]);
  }
  layout_ = make_layout(specs_, mesh_.shard_size(), flat_);

  memory_.clear();
  for (const Segment& segment : layout_.segments) {
    const c10::ScalarType dtype = dtypes[layout_.pieces[segment.pieces[0]].parameters[0]];
    memory_.push_back(allocate_shards(memory_.size(), dtype));
  }
  blocks_.clear();
  shard_shapes_.clear();
  const int rank = mesh_.shard_rank();
  for (const Piece& piece : layout_.pieces) {
    const std::int64_t first = sharing_ == Sharing::Host ? piece.whole_offset + rank * piece.block : piece.share_offset;
    shard_shapes_.push_back(layout_.shard_shape(blocks_.size(), rank));
    blocks_.push_back(elements(memory_[piece.segment], first, piece.block));
  }
}

c10::ScalarType ShardStore::compute_dtype(std::size_t segment) const {
  const std::size_t parameter = layout_.pieces[layout_.segments[segment].pieces[0]].parameters[0];
  const bool cast = param_dtype_ && c10::isFloatingType(dtype(segment)) && !keeps_dtype_[parameter];
  return cast ? *param_dtype_ : dtype(segment);
}

at::Tensor ShardStore::owned(std::size_t parameter) const {
  const int rank = mesh_.shard_rank();
  return elements(blocks_[layout_.locations[parameter].piece], layout_.offset_in_block(parameter, rank),
                  layout_.owned(parameter, rank).count);
}

at::Tensor ShardStore::allocate_private(c10::IntArrayRef shape, c10::ScalarType dtype) const {
  at::Tensor tensor = at::empty(shape, at::TensorOptions(home_).dtype(dtype).pinned_memory(pinned_));
  as_bytes(tensor).zero_();
  return tensor;
}

at::Tensor ShardStore::allocate_whole(std::size_t segment, c10::ScalarType dtype) const {
  const std::int64_t numel = layout_.segments[segment].whole_numel;
  if (sharing_ != Sharing::Host || numel == 0) return allocate_private({numel}, dtype);
  return carve(fast_paths(*mesh_.shard)->allocate_shared(bytes_of(numel, dtype)), 0, {numel}, dtype);
}

at::Tensor ShardStore::allocate_shards(std::size_t segment, c10::ScalarType dtype) const {
  if (sharing_ == Sharing::Host) return allocate_whole(segment, dtype);
  const std::int64_t numel = layout_.segments[segment].share_numel;
  if (pinned_ || !home_.is_cpu() || !mesh_.shard || fast_paths(*mesh_.shard) == nullptr)
    return allocate_private({numel}, dtype);
  // The other ranks of the host gather from the group's memory with one copy.
  const at::Tensor bytes =
      mesh_.shard->backend()->allocateTensor(bytes_of(numel, dtype), at::TensorOptions(c10::kByte));
  return carve(bytes.zero_(), 0, {numel}, dtype);
}

void ShardStore::write(std::size_t parameter, const at::Tensor& whole) const {
  if (whole.sizes() != specs_[parameter].shape) {
    throw std::invalid_argument(c10::str("A sharded parameter of shape ", c10::IntArrayRef(specs_[parameter].shape),
                                         " cannot take values of shape ", whole.sizes(), "."));
  }
  const ElementRange range = layout_.owned(parameter, mesh_.shard_rank());
  owned(parameter).copy_(whole.reshape({-1}).narrow(0, range.first, range.count));
}

void ShardStore::point_at_block(std::size_t piece) {
  repoint(shards_[piece].local, isolate(blocks_[piece], shard_shapes_[piece]));
}

void ShardStore::materialize() {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    if (shards_[piece].local.is_meta()) point_at_block(piece);
  }
}

void ShardStore::check(std::size_t piece) const {
  const Shard& shard = shards_[piece];
  const auto refuse = [&](const auto&... reason) {
    throw std::invalid_argument(c10::str("The shard of parameter '", name_of(shard), "' ", reason...));
  };
  if (shard.local.is_meta()) refuse("is still on the meta device. Give the model memory and values before it runs.");
  if (shard.local.device() != home_) {
    refuse("was moved to ", shard.local.device(), ", but its unit keeps shards on ", home_,
           ". Choose the device when the model is sharded.");
  }
  if (shard.local.sizes() != shard_shapes_[piece]) {
    refuse("was replaced by a tensor of shape ", shard.local.sizes(), ", but this rank's shard has shape ",
           c10::IntArrayRef(shard_shapes_[piece]), ".");
  }
}

Adoption ShardStore::adopt() {
  bool retyped = false;
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    check(piece);
    retyped |= shards_[piece].local.dtype() != blocks_[piece].dtype();
  }
  if (retyped) {
    std::vector<c10::ScalarType> dtypes;
    for (const Location& location : layout_.locations) dtypes.push_back(shards_[location.piece].local.scalar_type());
    lay_out(dtypes);
  }

  // All are read before any is written, because shards may have traded places.
  std::vector<std::pair<std::size_t, at::Tensor>> moved;
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    const at::Tensor& local = shards_[piece].local;
    if (local.numel() == 0 || (local.const_data_ptr() == blocks_[piece].const_data_ptr() && local.is_contiguous())) {
      continue;
    }
    moved.emplace_back(piece, local.storage().resizable() ? local : local.clone());
  }
  for (const auto& [piece, values] : moved) {
    elements(blocks_[piece], 0, values.numel()).view(values.sizes()).copy_(values);
    point_at_block(piece);
  }
  if (retyped) return Adoption::Retyped;
  return moved.empty() ? Adoption::Nothing : Adoption::Moved;
}

}  // namespace shoal::fsdp
