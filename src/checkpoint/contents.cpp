#include "checkpoint/contents.hpp"

#include <ATen/ops/empty.h>

#include <utility>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {

std::string attachment_name(const std::string& document, std::size_t number) { return concat(document, '/', number); }

void Outgoing::add(std::string_view prefix, const LocalTensor& local) {
  check_parts(local);
  for (const Part& part : local.parts) {
    if (local.tensor.is_meta()) fail(Kind::Unfit, part.names[0], " is on the meta device, so it has no values to save");
    Offer& offer = offers_.emplace_back();
    for (const std::string& name : part.names) offer.names.push_back(std::string(prefix) + name);
    offer.type = {stored_dtype(local.tensor.scalar_type(), part.names[0]), part.shape};
    offer.range = part.range;
    offer.grid = part.grid;
    offer.sample = part.sample;
    const Source& source = sources_.emplace_back(Source{local.tensor, {part.offset, part.range.count}});
    if (compare_ == Compare::Never || local.synchronized) continue;
    offer.checksum = compare_ == Compare::Now ? checksum(bytes_of(host_elements(source.tensor, source.range))) : 0;
  }
}

void Outgoing::add(const std::string& name, const at::Tensor& whole) {
  add("", LocalTensor{whole, {Part{{name}, whole.sizes().vec(), {0, whole.numel()}}}});
}

void Outgoing::add(const std::string& name, const Document& document) {
  const at::Tensor text = at::empty({std::ssize(document.text)}, at::kByte);
  document.text.copy(static_cast<char*>(text.data_ptr()), document.text.size());
  add(name, text);
  for (std::size_t i = 0; i < document.tensors.size(); ++i) add(attachment_name(name, i), document.tensors[i]);
}

Incoming::Incoming(Checkpoint checkpoint, int rank, int size)
    : checkpoint_(std::move(checkpoint)), rank_(rank), resized_(size != std::ssize(checkpoint_.manifest.files)) {
  for (const StoredTensor& tensor : checkpoint_.manifest.tensors) {
    for (const std::string& name : tensor.names) {
      by_name_[name] = &tensor;
      if (const auto common = common_name(name)) varied_.emplace(*common);
    }
  }
}

const StoredTensor* Incoming::find_common(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const StoredTensor* Incoming::find(const std::string& name, bool synchronized) const {
  if (synchronized) return find_common(name);
  const bool random = name.starts_with(kRandomPrefix);
  const auto& files = checkpoint_.manifest.files;
  if (random && (rank_ >= std::ssize(files) ? varies(name) : files[rank_].bytes == 0)) return nullptr;
  const StoredTensor* own = random || !resized_ ? find_common(own_name(rank_, name)) : nullptr;
  return own != nullptr ? own : find_common(name);
}

at::Tensor Incoming::read_whole(const StoredTensor& stored) const {
  const auto dtype = torch_dtype(stored.type.dtype);
  at::Tensor tensor = at::empty(stored.type.shape, dtype);
  std::vector<FileRead> reads;
  add_reads(reads, stored, {0, tensor.numel()}, Filler().sink(tensor, 0, dtype));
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
  Document document{read_bytes(checkpoint_, *stored)};
  while ((stored = find_value(attachment_name(name, document.tensors.size()))) != nullptr) {
    document.tensors.push_back(read_whole(*stored));
  }
  return document;
}

void Incoming::queue(const StoredTensor& stored, const at::Tensor& tensor, const Part& part) {
  add_reads(extents_, stored, part.range, filler_.sink(tensor, part.offset, torch_dtype(stored.type.dtype)), part.grid);
}

void Incoming::read_queued(const std::string& what) {
  run_reads(checkpoint_, std::exchange(extents_, {}), rank_ == 0 ? "loading " + what : "");
  filler_.finish();
}

}  // namespace shoal::checkpoint
