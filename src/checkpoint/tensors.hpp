#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/state.hpp"

/// Between LibTorch's tensors and the bytes of files.
namespace shoal::checkpoint {

/// `name` is for the error if the dtype has no place in the format.
std::string stored_dtype(at::ScalarType dtype, const std::string& name);
at::ScalarType torch_dtype(std::string_view dtype);

/// Throws unless the tensor is dense and its slices lie inside it and inside their shapes.
void check_slices(const LocalTensor& local);
/// Why a stored tensor cannot be loaded into a slice, or an empty string if it can.
std::string find_misfit(const TensorType& stored, const LocalTensor& local, const ShardSlice& slice);
/// Throws with the first few of the problems, if there are any.
void refuse_misfits(const fs::path& source, const std::vector<std::string>& problems, std::string_view advice = "");
/// The problem of a tie that the files do not have, and that the front cannot undo.
std::string describe_tie(const std::string& name, const std::string& other);
/// The slice's names, with those that can be untied last.
std::vector<std::string> inseparable_first(const JobState& state, const ShardSlice& slice);

/// A range of a tensor's elements, contiguous and on the CPU. Unless `copy`, it is a view where that is possible.
at::Tensor host_elements(const at::Tensor& tensor, Range range, bool copy = false);
std::string_view bytes_of(const at::Tensor& host_elements);
/// The two in one, for bytes that are needed only during the call.
void with_host_bytes(const at::Tensor& tensor, Range range, const std::function<void(std::string_view)>& use);

/// What the slice adds to the digests of its whole tensor, after a conversion to each of `dtypes`.
Digests digests_of(const at::Tensor& tensor, const ShardSlice& slice, const std::set<at::ScalarType>& dtypes);
/// The dtype itself, and those that a load may convert it to with a loss.
std::set<at::ScalarType> with_lossy_conversions(at::ScalarType dtype);

/// Makes sinks that write into tensors of any layout, dtype and device.
class Filler {
 public:
  /// Takes elements of `dtype`, and puts the first at `offset`.
  Sink sink(const at::Tensor& tensor, std::int64_t offset, at::ScalarType dtype);
  /// Completes the tensors that are not contiguous.
  void finish();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;
};

/// The default generators that a job draws from, under the names of their stored states.
std::vector<std::pair<std::string, at::Generator>> generators_of(const JobState& state);
inline constexpr std::string_view kRandomPrefix = "random/";

}  // namespace shoal::checkpoint
