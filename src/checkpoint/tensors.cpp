#include "checkpoint/tensors.hpp"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

#include "checkpoint/format/fail.hpp"
#include "fsdp/runtime/write_watch.hpp"

namespace shoal::checkpoint {
namespace {

constexpr std::pair<std::string_view, at::ScalarType> kDtypes[] = {{"F32", at::kFloat},
                                                                   {"BF16", at::kBFloat16},
                                                                   {"F16", at::kHalf},
                                                                   {"F64", at::kDouble},
                                                                   {"BOOL", at::kBool},
                                                                   {"U8", at::kByte},
                                                                   {"I8", at::kChar},
                                                                   {"U16", at::kUInt16},
                                                                   {"I16", at::kShort},
                                                                   {"U32", at::kUInt32},
                                                                   {"I32", at::kInt},
                                                                   {"U64", at::kUInt64},
                                                                   {"I64", at::kLong},
                                                                   {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                   {"F8_E5M2", at::kFloat8_e5m2},
                                                                   {"F8_E8M0", at::kFloat8_e8m0fnu},
                                                                   {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                                   {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                                                   {"C32", at::kComplexHalf},
                                                                   {"C64", at::kComplexFloat},
                                                                   {"C128", at::kComplexDouble}};

/// Eight-bit floats are left out: they mean nothing without the scales that are stored beside them.
bool is_wide_float(at::ScalarType dtype) { return at::isFloatingType(dtype) && c10::elementSize(dtype) > 1; }

/// Whether its memory holds its elements as a file does. Going around LibTorch's operators then saves most of the time
/// that a small tensor takes.
bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

}  // namespace

std::string stored_dtype(at::ScalarType dtype, const std::string& name) {
  for (const auto& [stored, type] : kDtypes) {
    if (type == dtype) return std::string(stored);
  }
  fail(Kind::Unfit, name, " has the dtype ", dtype, ", which a checkpoint cannot hold");
}

at::ScalarType torch_dtype(std::string_view dtype) {
  for (const auto& [stored, type] : kDtypes) {
    if (stored == dtype) return type;
  }
  fail(Kind::Unfit, "the dtype ", dtype, " is not supported");
}

void check_slices(const LocalTensor& local) {
  for (const ShardSlice& slice : local.slices) {
    const std::string& name = slice.names.at(0);
    if (local.tensor.layout() != at::kStrided || local.tensor.is_nested()) {
      fail(Kind::Unfit, name, " is sparse or nested; a checkpoint holds only dense tensors");
    }
    const TensorType type{stored_dtype(local.tensor.scalar_type(), name), slice.shape};
    if (slice.count == 0) continue;
    const auto [range, region] = subset_of(slice);
    if (std::min({range.first, slice.count, slice.offset}) < 0 || range.count != slice.count ||
        range.end() > type.elements() || (!region.empty() && !fits(region, slice.shape)) ||
        slice.offset + slice.count > local.tensor.numel()) {
      fail(Kind::Unfit, "this rank's shard of ", name, " does not fit its shape ", to_string(slice.shape));
    }
  }
}

std::string find_misfit(const TensorType& stored, const LocalTensor& local, const ShardSlice& slice) {
  if (stored.shape != slice.shape) {
    return concat(slice.names[0], " has the shape ", to_string(stored.shape), " there but ", to_string(slice.shape),
                  " in the model");
  }
  const auto from = torch_dtype(stored.dtype);
  const auto to = local.tensor.scalar_type();
  if (from == to || (is_wide_float(from) && is_wide_float(to))) return "";
  return concat(slice.names[0], " has the dtype ", from, " there but ", to, " in the model");
}

void refuse_misfits(const fs::path& source, const std::vector<std::string>& problems, std::string_view advice) {
  if (problems.empty()) return;
  const std::size_t shown = std::min<std::size_t>(problems.size(), 5);
  std::string list;
  for (std::size_t i = 0; i < shown; ++i) list += (i == 0 ? "" : "; ") + problems[i];
  if (shown < problems.size()) list += concat("; and ", problems.size() - shown, " more");
  fail(Kind::Unfit, source.string(), " does not fit the model: ", list, advice.empty() ? "" : ". ", advice);
}

std::string describe_tie(const std::string& name, const std::string& other) {
  return concat(name, " and ", other, " are tied in the model but separate there, so give ", other,
                " a parameter of its own before the model is sharded or wrapped");
}

std::vector<std::string> inseparable_first(const JobState& state, const ShardSlice& slice) {
  std::vector<std::string> names = slice.names;
  std::ranges::stable_partition(names, [&](const std::string& name) { return !state.separable.contains(name); });
  return names;
}

at::Tensor host_elements(const at::Tensor& tensor, Range range, bool copy) {
  return tensor.detach()
      .resolve_conj()
      .resolve_neg()
      .contiguous()
      .view(-1)
      .slice(0, range.first, range.end())
      .to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, copy);
}

std::string_view bytes_of(const at::Tensor& host_elements) {
  return {static_cast<const char*>(host_elements.const_data_ptr()), host_elements.nbytes()};
}

void with_host_bytes(const at::Tensor& tensor, Range range, const std::function<void(std::string_view)>& use) {
  if (range.count == 0) return use({});
  if (!is_plain_memory(tensor)) return use(bytes_of(host_elements(tensor, range)));
  use(bytes_of(tensor).substr(range.first * tensor.element_size(), range.count * tensor.element_size()));
}

Digests digests_of(const at::Tensor& tensor, const ShardSlice& slice, const std::set<at::ScalarType>& dtypes) {
  constexpr std::int64_t kPortionElements = std::int64_t{1} << 18;
  const Selection held = selection_of(slice);
  const at::Tensor flat = tensor.detach().reshape(-1);
  Digests digests;
  for (const auto dtype : dtypes) digests[stored_dtype(dtype, slice.names[0])] = {};
  for (std::int64_t first = 0; first < slice.count; first += kPortionElements) {
    const Range positions = intersect({first, kPortionElements}, {0, slice.count});
    const at::Tensor elements =
        host_elements(flat.narrow(0, slice.offset + first, positions.count), {0, positions.count});
    for (const auto dtype : dtypes) {
      const at::Tensor converted = elements.to(dtype);
      const std::string_view bytes = bytes_of(converted);
      const std::int64_t width = converted.element_size();
      Digest& sum = digests[stored_dtype(dtype, slice.names[0])];
      held.for_each_run(positions, [&](Range run, std::int64_t position) {
        sum += digest(bytes.substr((position - first) * width, run.count * width), run.first * width);
      });
    }
  }
  return digests;
}

std::set<at::ScalarType> with_lossy_conversions(at::ScalarType dtype) {
  if (!is_wide_float(dtype)) return {dtype};
  return {dtype, dtype == at::kDouble ? at::kFloat : dtype, at::kBFloat16, at::kHalf};
}

Sink Filler::sink(const at::Tensor& tensor, std::int64_t offset, at::ScalarType dtype) {
  if (is_plain_memory(tensor) && tensor.scalar_type() == dtype) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    fsdp::announce_write(tensor, fsdp::Write::Replaces);
    return [tensor, start = offset * tensor.element_size()](std::int64_t done, std::string_view bytes) {
      TORCH_INTERNAL_ASSERT(start + done + bytes.size() <= tensor.nbytes());
      std::memcpy(static_cast<char*>(tensor.mutable_data_ptr()) + start + done, bytes.data(), bytes.size());
    };
  }
  at::Tensor target = tensor.detach();
  // Other threads write it.
  fsdp::announce_write(target, fsdp::Write::Replaces);
  if (!target.is_contiguous()) target = staged_.emplace_back(target, target.contiguous()).second;
  return [flat = target.view(-1), offset, dtype](std::int64_t done, std::string_view bytes) {
    const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
    const auto count = std::ssize(bytes) / width;
    flat.narrow(0, offset + done / width, count).copy_(at::from_blob(const_cast<char*>(bytes.data()), {count}, dtype));
  };
}

void Filler::finish() {
  for (const auto& [tensor, contiguous] : std::exchange(staged_, {})) tensor.copy_(contiguous);
}

std::vector<std::pair<std::string, at::Generator>> generators_of(const JobState& state) {
  std::vector<at::Device> devices{at::kCPU};
  if (state.accelerator) devices.push_back(*state.accelerator);
  std::vector<std::pair<std::string, at::Generator>> generators;
  generators.reserve(devices.size());
  for (const at::Device device : devices) {
    generators.emplace_back(concat(kRandomPrefix, c10::DeviceTypeName(device.type(), /*lower_case=*/true)),
                            at::globalContext().defaultGenerator(device));
  }
  return generators;
}

}  // namespace shoal::checkpoint
