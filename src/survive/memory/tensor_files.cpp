#include "survive/memory/tensor_files.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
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

bool can_move(const at::Tensor& tensor) { return is_plain(tensor) && fsdp::can_relocate(tensor); }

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

void TensorFiles::forget_files() {
  files_.clear();
  gradient_buffers_.clear();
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

std::optional<Location> TensorFiles::find(const at::Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
  for (const auto& [inode, file] : files_) {
    if (data >= file->data() && data < file->data() + file->bytes()) return Location{inode, data - file->data(), bytes};
  }
  const auto file = comm::Mapping::holding(data, tensor.nbytes());
  if (!file) return std::nullopt;
  const std::uint64_t inode = inode_of(file->file());
  files_[inode] = file;
  return Location{inode, data - file->data(), bytes};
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
  return find(tensor);
}

at::Tensor TensorFiles::put_gradient(const at::Tensor& gradient, const void* parameter, Location& location) {
  at::Tensor in_file = gradient;
  if (!is_plain(gradient) || !find(gradient)) {
    at::Tensor& buffer = gradient_buffers_[parameter];
    // The user may have kept the last one.
    if (!buffer.defined() || buffer.storage().use_count() > 1 || buffer.sizes() != gradient.sizes() ||
        buffer.dtype() != gradient.dtype()) {
      buffer = allocate_in(gradient_pages_, gradient.sizes(), gradient.scalar_type());
      moved_since_trim_ += gradient.nbytes();
    }
    can_move(gradient) ? relocate(gradient, buffer) : void(buffer.copy_(gradient.detach()));
    in_file = buffer;
  }
  const std::optional<Location> found = find(in_file);
  TORCH_CHECK(found, "shoal: a memory file for the gradients cannot be made. See ulimit -n and ulimit -f.");
  location = *found;
  location.digest = digest_of({static_cast<const std::byte*>(in_file.const_data_ptr()), in_file.nbytes()});
  return in_file;
}

}  // namespace shoal::survival
