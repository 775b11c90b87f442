#include "fsdp/gradients/gradient_norm.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <optional>
#include <stdexcept>
#include <vector>

namespace shoal::fsdp {
namespace {

at::Tensor local_norm(std::span<const at::Tensor> tensors, double norm_type, c10::Device device) {
  std::vector<at::Tensor> norms{at::zeros({}, at::TensorOptions(device).dtype(c10::kDouble))};
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    const c10::ScalarType wide = c10::promoteTypes(tensor.scalar_type(), c10::kFloat);
    norms.push_back(at::linalg_vector_norm(tensor.to_dense(), norm_type, std::nullopt, false, wide).to(device));
  }
  return at::linalg_vector_norm(at::stack(norms), norm_type).view({1});
}

}  // namespace

at::Tensor gradient_norm(std::span<const SpreadGradients> sets, double norm_type, c10::Device device,
                         Collectives& collectives) {
  if (!(norm_type > 0)) throw std::invalid_argument(c10::str("The norm's type must be positive, not ", norm_type, "."));
  // A norm of norms is the norm of the whole. Gathering them, unlike a maximum, keeps NaN on every backend.
  std::vector<at::Tensor> norms;
  for (const auto& [groups, locals] : sets) {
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
