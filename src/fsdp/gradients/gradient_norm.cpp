#include "fsdp/gradients/gradient_norm.hpp"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>
#include <span>
#include <stdexcept>

#include "comm/digest.hpp"
#include "fsdp/gradients/exact_norm.hpp"
#include "fsdp/runtime/agreement.hpp"
#include "fsdp/runtime/collectives.hpp"
#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

std::atomic<bool> norms_are_exact = false;

at::Tensor local_norm(std::span<const at::Tensor> tensors, double norm_type, c10::Device device) {
  std::vector<at::Tensor> norms{at::zeros({}, at::TensorOptions(device).dtype(c10::kDouble))};
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const c10::ScalarType wide = c10::promoteTypes(tensor.scalar_type(), c10::kFloat);
    norms.push_back(at::linalg_vector_norm(tensor.to_dense(), norm_type, std::nullopt, false, wide).to(device));
  }
  return at::linalg_vector_norm(at::stack(norms), norm_type).view({1});
}

/// A collective. A scalar on `device` that tells apart any two sets whose bits differ.
at::Tensor digest_of_set(const SpreadGradients& set, c10::Device device) {
  // Each rank's bytes have a range of positions to themselves, and the digests of 2^15 ranks add up within an int64.
  constexpr int bits = 48;
  std::uint64_t position = 0;
  for (const Group& group : set.groups) position = position * group.size() + group.rank();
  position <<= bits;
  comm::Digest digest;
  for (const at::Tensor& local : set.locals) {
    const at::Tensor values = dense_on(c10::kCPU, local);
    digest.add({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()}, position);
    position += values.nbytes();
  }
  const auto own = static_cast<std::int64_t>(digest.folded() & ((std::uint64_t{1} << bits) - 1));
  const at::Tensor sum = at::full({}, own, at::TensorOptions(device).dtype(c10::kLong));
  Collectives collectives(device);
  for (const Group& group : set.groups) collectives.wait(collectives.all_reduce(group, "digest the gradients", sum));
  return sum;
}

/// Those on no groups come first, whether or not this rank has any.
std::vector<SpreadGradients> merged(const std::vector<SpreadGradients>& listed) {
  std::vector<SpreadGradients> sets(1);
  for (const SpreadGradients& more : listed) {
    auto set = std::ranges::find_if(sets, [&](const SpreadGradients& each) {
      return std::ranges::equal(each.groups, more.groups, {}, &Group::backend, &Group::backend);
    });
    if (set == sets.end()) set = sets.insert(set, {more.groups});
    std::ranges::copy_if(more.locals, std::back_inserter(set->locals), &at::Tensor::defined);
  }
  return sets;
}

}  // namespace

void take_norms_exactly() { norms_are_exact = true; }

bool takes_norms_exactly() { return norms_are_exact; }

void check_copies(const std::vector<SpreadGradients>& sets, const std::vector<Group>& across, c10::Device device,
                  const std::string& message) {
  const PlainOps plain;
  const at::Tensor total = at::zeros({}, at::TensorOptions(device).dtype(c10::kLong));
  for (const SpreadGradients& set : merged(sets)) {
    if (!set.locals.empty() || !set.groups.empty()) total.add_(digest_of_set(set, device));
  }
  const at::Tensor bounds = at::stack({total, total.neg()});
  maximum_over(across, device, "compare the gradients that count as copies", bounds);
  at::_assert_async(bounds.sum().eq(0), message);
}

at::Tensor gradient_norm(const std::vector<SpreadGradients>& sets, double norm_type, c10::Device device) {
  if (!(norm_type > 0)) throw std::invalid_argument(c10::str("The norm's type must be positive, not ", norm_type, "."));
  const PlainOps plain;
  // A maximum is exact anyway.
  if (norms_are_exact && device.is_cpu() && std::isfinite(norm_type)) {
    ExactNorm norm(norm_type);
    for (const auto& [groups, locals] : merged(sets)) norm.add(locals, groups);
    return at::full({}, norm.value(), c10::kDouble);
  }
  Collectives collectives(device);
  // A norm of norms is the norm of the whole. Gathering them, unlike a maximum, keeps NaN on every backend.
  std::vector<at::Tensor> norms;
  for (const auto& [groups, locals] : merged(sets)) {
    norms.push_back(local_norm(locals, norm_type, device));
    for (const Group& group : groups) {
      const at::Tensor all = at::empty({group.size() * norms.back().numel()}, norms.back().options());
      collectives.wait(collectives.all_gather(group, "find the norm of the gradients", {all}, {norms.back()}));
      norms.back() = all;
    }
  }
  return at::linalg_vector_norm(at::cat(norms), norm_type);
}

}  // namespace shoal::fsdp
