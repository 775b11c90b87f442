#include "survive/memory/tensor_files.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <malloc.h>

#include "fsdp/runtime/relocation.hpp"
#include "survive/keeper/held_files.hpp"

namespace shoal::survival {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == c10::kStrided && tensor.is_contiguous() && tensor.numel() > 0 &&
         !tensor.is_conj() && !tensor.is_neg();
}

/// Pinned memory has another allocator.
bool can_move(const at::Tensor& tensor) {
  return is_plain(tensor) && fsdp::can_relocate(tensor) && tensor.storage().allocator() == c10::GetCPUAllocator();
}

std::span<const std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace

std::shared_ptr<std::byte> TensorFiles::guard(std::shared_ptr<std::byte> block, std::size_t bytes) {
  auto fork_guard = std::make_shared<fsdp::ForkGuard>(std::vector{std::span(block.get(), bytes)},
                                                      std::vector<fsdp::ForkGuard::Bytes>());
  fork_guards_.push_back(fork_guard);
  // The guard must end before the block does.
  std::byte* const data = block.get();
  return {data, [block = std::move(block), fork_guard = std::move(fork_guard)](std::byte* /*data*/) mutable {
            fork_guard = nullptr;
            block = nullptr;
          }};
}

void TensorFiles::drop_fork_copies() {
  std::erase_if(fork_guards_, [](const std::weak_ptr<fsdp::ForkGuard>& each) {
    const std::shared_ptr<fsdp::ForkGuard> fork_guard = each.lock();
    if (fork_guard) fork_guard->drop_copy();
    return !fork_guard;
  });
}

std::vector<std::uint64_t> TensorFiles::keep_only(const std::set<std::uint64_t>& kept) {
  gradient_buffers_.clear();
  copies_.drop_idle();
  codes_.drop_idle();
  std::vector<std::uint64_t> dropped;
  for (const auto& [inode, file] : files_) {
    if (!kept.contains(inode)) dropped.push_back(inode);
  }
  for (const std::uint64_t inode : dropped) files_.erase(inode);
  return dropped;
}

at::Tensor TensorFiles::allocate_in(Pages& pages, at::IntArrayRef shape, at::ScalarType dtype) {
  const auto bytes = static_cast<std::size_t>(c10::multiply_integers(shape)) * c10::elementSize(dtype);
  if (bytes == 0) return at::empty(shape, dtype);
  const std::shared_ptr<std::byte> memory = guard(pages.allocate(bytes), bytes);
  const auto keep = [memory](void* /*data*/) {};
  return at::from_blob(memory.get(), shape, keep, at::TensorOptions(dtype));
}

at::Tensor TensorFiles::allocate(at::IntArrayRef shape, at::ScalarType dtype) {
  return allocate_in(state_pages_, shape, dtype);
}

std::optional<Location> TensorFiles::locate(std::span<const std::byte> bytes) {
  const std::byte* const data = bytes.data();
  for (const auto& [inode, file] : files_) {
    if (data >= file->data() && data < file->data() + file->bytes())
      return Location{inode, data - file->data(), std::ssize(bytes)};
  }
  const auto file = comm::Mapping::holding(data, bytes.size());
  if (!file) return std::nullopt;
  const std::uint64_t inode = inode_of(file->file());
  files_[inode] = file;
  hold_(file);
  return Location{inode, data - file->data(), std::ssize(bytes)};
}

void TensorFiles::relocate(const at::Tensor& tensor, const at::Tensor& buffer) {
  constexpr std::size_t kTrimBytes = std::size_t{8} << 20;
  fsdp::relocate(tensor, buffer);
  // Otherwise the heap would keep all that has left it.
  if (moved_since_trim_ >= kTrimBytes) {
    malloc_trim(0);
    moved_since_trim_ = 0;
  }
}

std::optional<Location> TensorFiles::put(const at::Tensor& tensor) {
  if (!is_plain(tensor)) return std::nullopt;
  if (can_move(tensor)) {
    moved_since_trim_ += tensor.nbytes();
    relocate(tensor, allocate(tensor.sizes(), tensor.scalar_type()));
  }
  return locate(bytes_of(tensor));
}

at::Tensor TensorFiles::put_gradient(const at::Tensor& gradient, const void* parameter) {
  at::Tensor& buffer = gradient_buffers_[parameter];
  // Holding the gradient itself would keep the engine from using it again.
  if (buffer.defined() && buffer.const_data_ptr() == gradient.const_data_ptr() && buffer.nbytes() == gradient.nbytes())
    return buffer;
  // The user may have kept the last one.
  if (!buffer.defined() || buffer.storage().use_count() > 1 || buffer.sizes() != gradient.sizes() ||
      buffer.dtype() != gradient.dtype()) {
    buffer = allocate_in(gradient_pages_, gradient.sizes(), gradient.scalar_type());
    moved_since_trim_ += gradient.nbytes();
  }
  can_move(gradient) ? relocate(gradient, buffer) : void(buffer.copy_(gradient.detach()));
  return buffer;
}

}  // namespace shoal::survival
