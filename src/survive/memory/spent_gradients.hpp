#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>

#include "fsdp/runtime/write_watch.hpp"

namespace shoal::survival {

/// What a record has of a gradient that a turn has left.
enum class Left : std::uint8_t { Values, Zeros, Spent };

/// A loop that clears its gradients as a turn begins leaves them *spent* as the one before ends. No record needs their
/// values, unless the program *carries* them on instead. This class watches for that.
class SpentGradients {
 public:
  /// A record begins. With `has_stepped`, any that is still there from the last was stepped with again.
  void begin(bool has_stepped);
  Left presume_spent(const at::Tensor& gradient);
  /// It stands in for one whose values a recovery did not have.
  void note_lost(const at::Tensor& gradient);

  /// Throws if the write carries on one that was lost.
  void before_write(const at::Tensor& tensor, fsdp::Write write);
  bool are_carried() const { return are_carried_; }

 private:
  struct Watched {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool is_lost = false;
  };
  using Table = std::unordered_map<const c10::StorageImpl*, Watched>;

  void note_carried(const Watched& watched);

  Table watched_;
  Table earlier_;
  bool has_stepped_ = false;
  bool are_carried_ = false;
};

}  // namespace shoal::survival
