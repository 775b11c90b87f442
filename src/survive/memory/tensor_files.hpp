#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "fsdp/runtime/fork_guard.hpp"
#include "survive/memory/pages.hpp"
#include "survive/memory/record.hpp"

namespace shoal::survival {

/// Gets tensors into memory files. The engine's shards are in some already.
class TensorFiles {
 public:
  using Hold = std::function<void(std::shared_ptr<const comm::Mapping>)>;
  /// `hold` is told of each file before a Location names it.
  explicit TensorFiles(Hold hold) : hold_(std::move(hold)) {}

  at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype);
  void keep_contents() { state_pages_.keep_contents(); }
  /// Gives forked children a copy of their own of `block`, for as long as the result lives.
  std::shared_ptr<std::byte> guard(std::shared_ptr<std::byte> block, std::size_t bytes);
  /// See ForkGuard::drop_copy.
  void drop_fork_copies();

  /// Where the tensor lies, if it is in a file or can be moved into one with all its aliases.
  std::optional<Location> put(const at::Tensor& tensor);
  /// A gradient can always be copied. Returns the tensor that has its values in a file.
  at::Tensor put_gradient(const at::Tensor& gradient, const void* parameter);
  std::optional<Location> locate(std::span<const std::byte> bytes);

  /// For the old values of tensors, and for the codes that take updates back.
  Scratch& copies() { return copies_; }
  Scratch& codes() { return codes_; }

  /// All that locate() has found.
  const Files& files() const { return files_; }
  /// Lets go of all but `kept`, and returns their inodes.
  std::vector<std::uint64_t> keep_only(const std::set<std::uint64_t>& kept);

 private:
  at::Tensor allocate_in(Pages& pages, at::IntArrayRef shape, at::ScalarType dtype);
  void relocate(const at::Tensor& tensor, const at::Tensor& buffer);

  Hold hold_;
  /// Apart, because a later generation may keep the first one's files.
  Pages state_pages_;
  Pages gradient_pages_{/*is_scratch=*/true};
  Scratch copies_{/*is_sparse=*/false};
  Scratch codes_{/*is_sparse=*/true};
  Files files_;
  std::vector<std::weak_ptr<fsdp::ForkGuard>> fork_guards_;
  /// By parameter, for gradients that autograd makes afresh in every step.
  std::map<const void*, at::Tensor> gradient_buffers_;
  std::size_t moved_since_trim_ = 0;
};

}  // namespace shoal::survival
