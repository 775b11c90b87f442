#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "fsdp/gradients/gradients.hpp"
#include "fsdp/runtime/context.hpp"

namespace shoal::fsdp {

/// Averages gradients over the ranks and leaves each its shard. One reduction runs beside the next unit's backward.
///
/// Every rank sends every trainable piece, with zeros for the parameters that it did not use, so that the collectives
/// do not depend on the data.
class Reducer {
 public:
  explicit Reducer(Context& context) : context_(context), streams_(context.streams) {}

  void start(Gradients& gradients);
  /// Brings the last reduction to its targets, on the reduce stream.
  void finish();

 private:
  /// The trainable pieces of one segment.
  struct Batch {
    const UnitState* unit = nullptr;
    Gradients* gradients = nullptr;
    std::vector<std::size_t> pieces;
    /// Where each piece's block starts in `output`, and the sum of the blocks.
    std::vector<std::int64_t> offsets;
    std::int64_t numel = 0;
    c10::ScalarType dtype = c10::kFloat;
    /// The dtype of `output`, which may be wider.
    c10::ScalarType sum_dtype = c10::kFloat;
    /// Empty if the sum over replicas is put off.
    std::vector<Gradients::Target> targets;
    /// What `output` still has to be multiplied by.
    double scale = 1;

    at::Tensor input;
    /// Undefined if the backend writes straight to the targets.
    at::Tensor output;
    Buffer input_buffer;
    Buffer output_buffer;
    /// Buffers from a custom collective belong to the compute stream's allocator.
    bool custom = false;
    PendingCall pending;
  };

  Batch describe(Gradients& gradients, std::size_t segment, bool set_aside);
  void allocate_output(Batch& batch);
  void scatter_in_place(Batch& batch, const std::vector<at::Tensor>& whole, FastPaths& paths);
  void pack(Batch& batch, const std::vector<at::Tensor>& whole);
  void scatter_packed(Batch& batch);
  void sum_replicas(Batch& batch);
  void settle(Batch& batch);
  void deliver(const Batch& batch) const;

  Context& context_;
  const Streams& streams_;
  std::optional<Batch> running_;
};

}  // namespace shoal::fsdp
