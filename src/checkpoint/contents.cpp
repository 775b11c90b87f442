#include "checkpoint/contents.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {

namespace {

double norm_of(const Outgoing::Source& source) {
  constexpr std::int64_t kPortionElements = std::int64_t{1} << 20;
  const at::Tensor flat = source.tensor.detach().reshape(-1).slice(0, source.range.first, source.range.end());
  double squares = 0;
  for (const at::Tensor& portion : flat.split(kPortionElements)) {
    squares += std::pow(at::linalg_vector_norm(portion.to(at::kFloat)).item<double>(), 2);
  }
  return std::sqrt(squares);
}

/// Returns the tensor that the reads will fill.
at::Tensor add_whole(std::vector<FileRead>& reads, const StoredTensor& stored) {
  at::Tensor tensor = at::empty(stored.type.shape, torch_dtype(stored.type.dtype));
  add_reads(reads, stored, {{0, tensor.numel()}}, copy_to(static_cast<char*>(tensor.mutable_data_ptr())));
  return tensor;
}

}  // namespace

std::string shard_prefix(const std::string& owner) { return std::string(kShardedPrefix) + owner + '/'; }

void Outgoing::add(std::string_view prefix, const LocalTensor& local) {
  check_slices(local);
  for (const ShardSlice& slice : local.slices) {
    if (local.tensor.is_meta())
      fail(Kind::Unfit, slice.names[0], " is on the meta device, so it has no values to save");
    WriteItem& item = items_.emplace_back();
    for (const std::string& name : slice.names) item.names.push_back(std::string(prefix) + name);
    item.type = {stored_dtype(local.tensor.scalar_type(), slice.names[0]), slice.shape};
    item.subset = subset_of(slice);
    if (local.has_replicas) item.copies = Copies::InItsMesh;
    if (local.may_have_copies) item.copies = Copies::InOtherMeshes;
    if (local.left_out)
      item.digests = digests_of(local.tensor, slice, with_lossy_conversions(local.tensor.scalar_type()));
    const Source& source = sources_.emplace_back(Source{local.tensor, {slice.offset, slice.count}});
    if (compare_ == Compare::Never || (local.synchronized && item.copies == Copies::None)) continue;
    item.checksum = 0;
    if (compare_ == Compare::Later) continue;
    if (local.left_out) {
      item.checksum = item.digests.at(item.type.dtype).folded();
    } else {
      with_host_bytes(source.tensor, source.range, [&](auto bytes) { item.checksum = digest(bytes).folded(); });
    }
    if (local.may_have_copies && local.is_parameter && local.tensor.is_floating_point()) item.norm = norm_of(source);
  }
}

void Outgoing::add(const std::string& name, const at::Tensor& whole) {
  add("", LocalTensor{whole, {ShardSlice{{name}, whole.sizes().vec(), 0, whole.numel()}}});
}

void Outgoing::add(const std::string& name, const Document& document) {
  const at::Tensor text = at::empty({std::ssize(document.text)}, at::kByte);
  document.text.copy(static_cast<char*>(text.data_ptr()), document.text.size());
  add(name, text);
  for (std::size_t i = 0; i < document.tensors.size(); ++i) add(attachment_name(name, i), document.tensors[i]);
  for (const LocalTensor& shard : document.shards) add(shard_prefix(name), shard);
}

Incoming::Incoming(Checkpoint checkpoint, int rank, int size, bool takes_first_copy)
    : checkpoint_(std::move(checkpoint)),
      rank_(rank),
      resized_(size != std::ssize(checkpoint_.manifest.files)),
      takes_first_copy_(takes_first_copy) {
  const auto& files = checkpoint_.manifest.files;
  for (int old = 0; old < std::ssize(files); ++old) {
    if (files[old].bytes > 0) saved_ranks_.push_back(old);
  }
  random_source_ = choose_random_source(saved_ranks_, size, rank);
  for (const StoredTensor& tensor : checkpoint_.manifest.tensors) {
    for (const std::string& name : tensor.names) {
      by_name_[name] = &tensor;
      const std::string_view common = common_name(name);
      if (common != name) varied_.emplace(common);
      if (tensor.copy != Copies::None) copies_.emplace(common, tensor.copy);
    }
  }
}

const StoredTensor* Incoming::find_common(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const StoredTensor* Incoming::find(const std::string& name) const {
  const bool random = name.starts_with(kRandomPrefix);
  const int rank = random ? random_source_.rank : rank_;
  const StoredTensor* own = (random || !resized_) && varies(name) ? find_common(own_name(rank, name)) : nullptr;
  return own != nullptr ? own : find_common(name);
}

bool Incoming::differs(const std::string& document) const {
  const auto first = varied_.lower_bound(document + '/');
  return varies(document) || (first != varied_.end() && first->starts_with(document + '/'));
}

std::uint64_t Incoming::salt_for(const std::string& name) const {
  return differs(name) || saved_ranks_.size() == 1 ? random_source_.salt : 0;
}

const StoredTensor* Incoming::find(const std::string& name, const LocalTensor& local, const ShardSlice& slice) const {
  if (!local.synchronized) return find(name);
  const StoredTensor* own = may_take_copy(name, local) ? find(name) : nullptr;
  // Digests show by themselves whether the ranks that name a copy hold it.
  return own != nullptr && (!own->digests.empty() || wrote(*own, slice)) ? own : find_common(name);
}

bool Incoming::may_take_copy(const std::string& name, const LocalTensor& local) const {
  if (!local.synchronized || local.may_have_copies) return true;
  const auto copy = copies_.find(name);
  return local.has_replicas && copy != copies_.end() && copy->second == Copies::InItsMesh;
}

bool Incoming::wrote(const StoredTensor& stored, const ShardSlice& slice) const {
  return !resized_ && std::ranges::any_of(stored.slices, [&, subset = subset_of(slice)](const StoredSlice& each) {
    return each.file == rank_ && each.subset == subset;
  });
}

bool Incoming::check_copies(const std::string& name, const LocalTensor& local, const ShardSlice& slice) const {
  if (!copies_.contains(name)) return false;
  if (takes_first_copy_ || slice.count == 0) return true;
  if (const StoredTensor* own = find(name); may_take_copy(name, local) && own != nullptr && wrote(*own, slice)) {
    return true;
  }
  fail(Kind::Unfit, name, " had different values on ranks that saved the same part, so it loads only into their ",
       "layout. If they are copies that have drifted, load it with take_first_copy");
}

at::Tensor Incoming::read_whole(const StoredTensor& stored) const {
  std::vector<FileRead> reads;
  at::Tensor tensor = add_whole(reads, stored);
  run_reads(checkpoint_, std::move(reads));
  return tensor;
}

std::optional<Document> Incoming::read_document(const std::string& name, std::optional<int> rank) const {
  const auto find_value = [&](const std::string& wanted) {
    const StoredTensor* own = rank ? find_common(own_name(*rank, wanted)) : find(wanted);
    return own != nullptr ? own : find_common(wanted);
  };
  const StoredTensor* stored = find_value(name);
  if (stored == nullptr) return std::nullopt;
  Document document{std::string(stored->type.bytes(), '\0')};
  std::vector<FileRead> reads;
  add_reads(reads, *stored, {{0, stored->type.elements()}}, copy_to(document.text.data()));
  while ((stored = find_value(attachment_name(name, document.tensors.size()))) != nullptr) {
    document.tensors.push_back(add_whole(reads, *stored));
  }
  run_reads(checkpoint_, std::move(reads));
  return document;
}

void Incoming::queue(const StoredTensor& stored, const at::Tensor& tensor, const ShardSlice& slice) {
  add_reads(extents_, stored, subset_of(slice), filler_.sink(tensor, slice.offset, torch_dtype(stored.type.dtype)));
}

void Incoming::read_queued(const std::string& what) {
  run_reads(checkpoint_, std::exchange(extents_, {}), rank_ == 0 ? "loading " + what : "", &kept_);
  filler_.finish();
}

void Incoming::verify_ahead(std::vector<FileRead> reads) {
  constexpr std::int64_t kKeptBytes = std::int64_t{256} << 20;
  kept_.room = kKeptBytes;
  run_reads(checkpoint_, std::move(reads), rank_ == 0 ? "verifying a checkpoint" : "", &kept_);
  kept_.room = 0;
}

}  // namespace shoal::checkpoint
