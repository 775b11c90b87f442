#include "fsdp/unit/shard_store.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "comm/os/memory.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/heap.hpp"
#include "fsdp/runtime/storages.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/interleaving.hpp"
#include "fsdp/unit/settings.hpp"

namespace shoal::fsdp {
namespace {

Sharing choose_sharing(const UnitGroups& mesh, const UnitOptions& options, c10::Device device) {
  const bool allowed = allows_sharing(options);
  if (options.writes_weights || (options.offload && !device.is_cpu())) return Sharing::Private;
  if (!mesh.shard) return Sharing::Alone;
  return allowed && device.is_cpu() && fast_paths(*mesh.shard) != nullptr ? Sharing::Host : Sharing::Private;
}

int kind_of(c10::ScalarType dtype, bool keeps_dtype, bool frozen = false, bool meta = false) {
  return static_cast<int>(dtype) * 8 + (keeps_dtype ? 4 : 0) + (frozen ? 2 : 0) + (meta ? 1 : 0);
}

}  // namespace

const std::string& name_of(const Shard& shard) { return shard.slices.front().names.front(); }

ShardStore::ShardStore(std::span<const Parameter> parameters, std::span<const Source> sources, UnitGroups mesh,
                       const UnitOptions& options, c10::Device device)
    : mesh_(std::move(mesh)),
      flat_(!options.use_orig_params),
      has_values_(std::ranges::none_of(parameters, [](const Parameter& each) { return each.codec != nullptr; })),
      param_dtype_(options.mixed_precision.param_dtype),
      home_(options.offload ? c10::Device(c10::kCPU) : device),
      pinned_(options.offload && options.pin_memory && !device.is_cpu()),
      sharing_(has_values_ ? choose_sharing(mesh_, options, device) : Sharing::Private) {
  std::vector<c10::ScalarType> dtypes;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    // A flat shard has one requires_grad and one device, so frozen and meta parameters get their own.
    const int kind =
        kind_of(tensor.scalar_type(), parameter.keep_dtype, !tensor.requires_grad(), !sources[specs_.size()]);
    specs_.push_back({tensor.sizes().vec(), parameter.flat_shard.value_or(kind), parameter.dim});
    keeps_dtype_.push_back(parameter.keep_dtype);
    dtypes.push_back(tensor.scalar_type());
  }
  lay_out(dtypes);

  const int rank = mesh_.shard_rank();
  for (std::size_t index = 0; index < layout_.pieces.size(); ++index) {
    const Piece& piece = layout_.pieces[index];
    Shard shard{.local = blocks_[index].make_shard(),
                .primary = mesh_.replica_rank() == 0 && (rank == 0 || !piece.copied())};
    for (const std::size_t parameter : piece.parameters) {
      const Range range = layout_.owned(parameter, rank);
      shard.slices.push_back({parameters[parameter].names, specs_[parameter].shape, range.first, range.count,
                              layout_.offset_in_block(parameter, rank)});
      if (!sources[parameter]) {
        shard.local = at::empty(blocks_[index].shard_shape(), shard.local.options().device(c10::kMeta));
      }
    }
    // The flag goes on a second handle: an adapter that wraps `local` needs it to stay out of autograd.
    shard.parameter = shard.local.detach().set_requires_grad(parameters[piece.parameters[0]].tensor.requires_grad());
    shards_.push_back(std::move(shard));
  }
  objects_.resize(shards_.size());
}

void ShardStore::lay_out(std::span<const c10::ScalarType> dtypes) {
  // Flat pieces are the optimizer's tensors, so they stay as they were first made.
  for (std::size_t parameter = 0; parameter < specs_.size() && !flat_; ++parameter) {
    specs_[parameter].kind = kind_of(dtypes[parameter], keeps_dtype_[parameter]);
  }
  layout_ = make_layout(specs_, mesh_.shard_size(), flat_);
  if (!has_values_) layout_.drop_values();

  fork_guard_.reset();
  memory_.clear();
  for (const Segment& segment : layout_.segments) {
    const c10::ScalarType dtype = dtypes[layout_.pieces[segment.pieces[0]].parameters[0]];
    memory_.push_back(allocate_shards(memory_.size(), dtype));
  }
  blocks_.clear();
  const int rank = mesh_.shard_rank();
  for (const Piece& piece : layout_.pieces) {
    const std::int64_t first = sharing_ == Sharing::Host ? piece.whole_offset + rank * piece.block : piece.share_offset;
    blocks_.emplace_back(elements(memory_[piece.segment], first, has_values_ ? piece.block : 0),
                         layout_.shard_shape(blocks_.size(), rank));
  }
  if (uses_group_memory()) guard_against_forks();
}

bool ShardStore::uses_group_memory() const {
  return has_values_ && !pinned_ && home_.is_cpu() && mesh_.shard && fast_paths(*mesh_.shard) != nullptr;
}

void ShardStore::guard_against_forks() {
  const auto bytes = [](const at::Tensor& tensor) {
    return ForkGuard::Bytes(static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes());
  };
  std::vector<ForkGuard::Bytes> own;
  std::vector<ForkGuard::Bytes> others;
  for (std::size_t segment = 0; segment < memory_.size(); ++segment) {
    for (const std::size_t piece : layout_.segments[segment].pieces) own.push_back(bytes(block(piece)));
    if (sharing_ == Sharing::Host) others.push_back(bytes(memory_[segment]));
  }
  fork_guard_.emplace(own, others);
}

c10::ScalarType ShardStore::compute_dtype(std::size_t segment) const {
  const std::size_t parameter = layout_.pieces[layout_.segments[segment].pieces[0]].parameters[0];
  const bool cast = param_dtype_ && c10::isFloatingType(dtype(segment)) && !keeps_dtype_[parameter];
  return cast ? *param_dtype_ : dtype(segment);
}

at::Tensor ShardStore::owned(std::size_t parameter) const {
  const int rank = mesh_.shard_rank();
  return elements(block(layout_.locations[parameter].piece), layout_.offset_in_block(parameter, rank),
                  layout_.owned(parameter, rank).count);
}

at::Tensor ShardStore::allocate_private(c10::IntArrayRef shape, c10::ScalarType dtype) const {
  return at::empty(shape, at::TensorOptions(home_).dtype(dtype).pinned_memory(pinned_));
}

at::Tensor ShardStore::allocate_zeros(std::int64_t numel, c10::ScalarType dtype) const {
  at::Tensor tensor = allocate_private({numel}, dtype);
  as_bytes(tensor).zero_();
  return tensor;
}

at::Tensor ShardStore::allocate_whole(std::size_t segment, c10::ScalarType dtype) const {
  const std::int64_t numel = layout_.segments[segment].whole_numel;
  if (sharing_ != Sharing::Host || numel == 0) return allocate_zeros(numel, dtype);
  return carve(fast_paths(*mesh_.shard)->allocate_shared(bytes_of(numel, dtype)), 0, {numel}, dtype);
}

at::Tensor ShardStore::allocate_shards(std::size_t segment, c10::ScalarType dtype) const {
  if (sharing_ == Sharing::Host) return allocate_whole(segment, dtype);
  const std::int64_t numel = layout_.segments[segment].share_numel;
  if (!uses_group_memory()) return allocate_zeros(numel, dtype);
  // The other ranks of the host gather from the group's memory with one copy.
  const at::Tensor bytes =
      mesh_.shard->backend()->allocateTensor(bytes_of(numel, dtype), at::TensorOptions(c10::kByte));
  return carve(bytes.zero_(), 0, {numel}, dtype);
}

at::Tensor ShardStore::own_part(std::size_t parameter, const at::Tensor& whole) const {
  const std::size_t piece = layout_.locations[parameter].piece;
  const Range range = layout_.owned(parameter, mesh_.shard_rank());
  const at::Tensor flat = layout_.is_interleaved(piece) ? line_up_shards(layout_, piece, whole) : whole.reshape({-1});
  return flat.narrow(0, range.first, range.count);
}

void ShardStore::write(std::size_t parameter, const at::Tensor& whole) const {
  owned(parameter).copy_(own_part(parameter, whole));
}

at::Tensor ShardStore::in_shard(std::size_t parameter) const {
  const int rank = mesh_.shard_rank();
  const at::Tensor local = shards_[layout_.locations[parameter].piece].local.variable_data();
  return flat_ ? local.narrow(0, layout_.offset_in_block(parameter, rank), layout_.owned(parameter, rank).count)
               : local;
}

void ShardStore::update_shards() const {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) blocks_[piece].copy_to(shards_[piece].local);
}

void ShardStore::vacate(std::size_t piece) {
  TORCH_CHECK(!blocks_[piece].is_exported(shards_[piece].local), "Parameter '", name_of(shards_[piece]),
              "' was given other memory after NumPy was handed its shard, and such an array cannot follow the old ",
              "values. Copy the values in with copy_, or give NumPy a clone.");
  blocks_[piece].vacate();
}

void ShardStore::leave_aliases_behind(std::size_t piece) {
  const at::Tensor& local = shards_[piece].local;
  if (flat_ || local.numel() == 0 || (local.storage().use_count() == 1 && blocks_[piece].holds(local))) return;
  vacate(piece);
  repoint(local, blocks_[piece].make_shard());
  if (guarded_) blocks_[piece].guard(local);
  // It is still the shard that earlier forwards used.
  *(*identities_)[piece] = identify(piece);
}

void ShardStore::watch_shards() {
  watched_ = home_.is_cpu();
  for (std::size_t piece = 0; watched_ && piece < shards_.size(); ++piece) blocks_[piece].watch(shards_[piece].local);
}

std::optional<std::size_t> ShardStore::take_written_shard() {
  if (!(std::exchange(watched_, false) || guarded_) || released_) return std::nullopt;
  std::optional<std::size_t> first;
  for (std::size_t piece = shards_.size(); piece-- > 0;) {
    if (blocks_[piece].take_written(shards_[piece].local)) first = piece;
  }
  return first;
}

void ShardStore::guard() {
  guarded_ = true;
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) blocks_[piece].guard(shards_[piece].local);
}

void ShardStore::unguard() {
  guarded_ = false;
  for (Block& block : blocks_) block.unguard();
}

void ShardStore::check_shards() const {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    const at::Tensor& local = shards_[piece].local;
    const auto refuse = [&](const auto&... reason) {
      throw std::invalid_argument(c10::str("The shard of parameter '", name_of(shards_[piece]), "' ", reason...));
    };
    TORCH_CHECK(!local.is_meta(), "The shard of parameter '", name_of(shards_[piece]), "' is still on the meta ",
                "device. Give the model memory and values before it runs.");
    if (local.device() != home_) {
      refuse("was moved to ", local.device(), ", but its unit keeps shards on ", home_,
             ". Choose the device when the model is sharded.");
    }
    if (local.layout() != c10::kStrided || local.sizes() != blocks_[piece].shard_shape()) {
      refuse("was replaced by a ", local.layout(), " tensor of shape ", local.sizes(),
             ", but this rank's shard is dense, with shape ", c10::IntArrayRef(blocks_[piece].shard_shape()), ".");
    }
    if (has_values_ && local.unsafeGetTensorImpl()->is_python_dispatch()) {
      refuse("was replaced by a tensor subclass. Quantize or convert parameters before sharding.");
    }
    if (has_values_ && local.numel() > 0 && local.storage().nbytes() == 0)
      refuse("has no memory: its storage was freed.");
  }
}

bool ShardStore::needs_new_blocks() const {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    const at::Tensor& local = shards_[piece].local;
    if (local.dtype() != block(piece).dtype() || local.device() != home_) return true;
  }
  return released_;
}

bool ShardStore::is_replaced(std::size_t piece) const {
  return !identities_ || *(*identities_)[piece] != identify(piece);
}

bool ShardStore::is_replaced() const {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    if (is_replaced(piece)) return true;
  }
  return false;
}

bool ShardStore::holds_its_shards() const {
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    if (!blocks_[piece].holds(shards_[piece].local)) return false;
  }
  return true;
}

void ShardStore::release() {
  // The old memory is never written again, so a storage that cannot move may stay in it.
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    if (!blocks_[piece].is_exported(shards_[piece].local)) blocks_[piece].vacate();
  }
  fork_guard_.reset();
  for (Block& block : blocks_) block = Block(at::empty({0}, block.memory().options()), block.shard_shape());
  for (at::Tensor& memory : memory_) {
    // The group's allocator would keep the pages for its next call.
    if (sharing_ != Sharing::Host && uses_group_memory() && memory.storage().use_count() == 1)
      discard_shared_pages(memory);
    memory = at::empty({0}, memory.options());
  }
  released_ = true;
}

void ShardStore::lay_out_again() {
  release();
  std::vector<c10::ScalarType> dtypes;
  for (const Location& location : layout_.locations) dtypes.push_back(shards_[location.piece].local.scalar_type());
  lay_out(dtypes);
  released_ = false;
}

ShardIdentity ShardStore::identify(std::size_t piece) const {
  const at::Tensor& local = shards_[piece].local;
  return {objects_[piece], local.storage().getWeakStorageImpl(), local.storage_offset()};
}

at::Tensor ShardStore::blank_shard(std::size_t piece) {
  if (released_ || guarded_) return {};
  vacate(piece);
  const at::Tensor bytes = as_bytes(block(piece));
  if (bytes.is_cpu()) comm::make_present(bytes.const_data_ptr(), bytes.nbytes(), /*for_writing=*/true);
  bytes.zero_();
  return blocks_[piece].make_shard();
}

void ShardStore::adopt() {
  if (fork_guard_) fork_guard_->drop_copy();
  std::vector<bool> replaced(shards_.size());
  std::vector<std::size_t> outside;
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    const at::Tensor& local = shards_[piece].local;
    replaced[piece] = is_replaced(piece);
    if (!blocks_[piece].holds(local)) {
      outside.push_back(piece);
    } else if (!local.storage().resizable()) {
      blocks_[piece].is_exported(local);  // Forgets an export that has ended.
    }
  }
  copied_shards_ = !outside.empty();
  // All leave before any comes, because shards may have traded places.
  for (const std::size_t piece : outside) vacate(piece);
  for (const std::size_t piece : outside) blocks_[piece].take(shards_[piece].local, replaced[piece]);
  if (identities_ && std::find(replaced.begin(), replaced.end(), true) == replaced.end()) return;

  std::vector<std::shared_ptr<ShardIdentity>> now;
  for (std::size_t piece = 0; piece < shards_.size(); ++piece) {
    now.push_back(replaced[piece] ? std::make_shared<ShardIdentity>(identify(piece)) : (*identities_)[piece]);
  }
  identities_ = std::make_shared<const decltype(now)>(std::move(now));
}

}  // namespace shoal::fsdp
