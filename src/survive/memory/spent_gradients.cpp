#include "survive/memory/spent_gradients.hpp"

#include <algorithm>
#include <utility>

#include "shoal/checkpoint/error.hpp"
#include "survive/memory/journal.hpp"

namespace shoal::survival {
namespace {

const c10::StorageImpl* key_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

}  // namespace

void SpentGradients::begin(bool has_stepped) {
  earlier_ = std::exchange(watched_, {});
  has_stepped_ = has_stepped;
}

Left SpentGradients::presume_spent(const at::Tensor& gradient) {
  if (gradient.numel() == 0) return Left::Zeros;
  const auto earlier = earlier_.find(key_of(gradient));
  if (earlier != earlier_.end()) {
    if (has_stepped_) note_carried(earlier->second);
    watched_.insert(*earlier);
    return Left::Spent;
  }
  if (std::ranges::all_of(extent_of(gradient), [](std::byte each) { return each == std::byte{0}; })) return Left::Zeros;
  watched_.emplace(key_of(gradient), Watched{gradient.storage().getWeakStorageImpl()});
  return Left::Spent;
}

void SpentGradients::note_lost(const at::Tensor& gradient) {
  if (gradient.numel() > 0) watched_.emplace(key_of(gradient), Watched{gradient.storage().getWeakStorageImpl(), true});
}

void SpentGradients::before_write(const at::Tensor& tensor, fsdp::Write write) {
  const auto found = watched_.extract(key_of(tensor));
  if (found && write == fsdp::Write::Changes) note_carried(found.mapped());
}

void SpentGradients::note_carried(const Watched& watched) {
  are_carried_ = true;
  if (!watched.is_lost) return;
  throw CheckpointError(CheckpointError::Kind::Damaged,
                        "the gradients could not be restored: this turn uses those that the last one had stepped with, "
                        "which no earlier turn did. Clear them after each step of the optimizer");
}

}  // namespace shoal::survival
