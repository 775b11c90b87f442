#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "fsdp/runtime/fork_guard.hpp"
#include "survive/memory/pages.hpp"
#include "survive/memory/record.hpp"

namespace shoal::survival {

/// Gets tensors into memory files. The engine's shards are in some already.
class TensorFiles {
 public:
  at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype);
  void keep_contents() { state_pages_.keep_contents(); }
  /// Gives forked children a copy of their own of `block`, for as long as the result lives.
  std::shared_ptr<std::byte> guard(std::shared_ptr<std::byte> block, std::size_t bytes);
  /// See ForkGuard::drop_copy.
  void drop_fork_copies();

  /// Where the tensor lies, if it is in a file or can be moved into one with all its aliases.
  std::optional<Location> put(const at::Tensor& tensor);
  /// The same for a gradient, which can always be copied. Returns what must be kept alive until the update is done.
  at::Tensor put_gradient(const at::Tensor& gradient, const void* parameter, Location& location);

  /// All that put() has used.
  const Files& files() const { return files_; }
  void forget_files();

 private:
  at::Tensor allocate_in(Pages& pages, at::IntArrayRef shape, at::ScalarType dtype);
  std::optional<Location> find(const at::Tensor& tensor);
  void relocate(const at::Tensor& tensor, const at::Tensor& buffer);

  /// Apart, because a later generation may keep the first one's files.
  Pages state_pages_;
  Pages gradient_pages_;
  Files files_;
  std::vector<std::weak_ptr<fsdp::ForkGuard>> fork_guards_;
  /// By parameter, for gradients that autograd makes afresh in every step.
  std::map<const void*, at::Tensor> gradient_buffers_;
  std::size_t moved_since_trim_ = 0;
};

}  // namespace shoal::survival
