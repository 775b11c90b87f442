#include "shoal/fsdp/parallel_module.hpp"

#include <algorithm>
#include <stdexcept>

namespace shoal {

at::Tensor ParallelModule::register_part(const std::string& name, const at::Tensor& whole,
                                         const std::vector<MeshAxis>& axes, const std::vector<Placement>& placements) {
  if (std::ranges::any_of(placements, &Placement::is_partial)) {
    throw std::invalid_argument("Parameter '" + name + "' cannot be partial, as no rank would have its values.");
  }
  TensorSpec spec(Mesh(axes), placements, whole.sizes().vec());
  at::Tensor part = register_parameter(name, spec.local_part(whole), whole.requires_grad());
  declarations_.parts.push_back({part, std::move(spec), decltype(Part::whole)(whole.getIntrusivePtr())});
  return part;
}

void ParallelModule::sum_gradients(const std::vector<at::Tensor>& parameters, const MeshAxis& axis) {
  for (const at::Tensor& parameter : parameters) declarations_.partial_gradients.emplace_back(parameter, axis);
  expect_same_data(axis);
}

void ParallelModule::expect_same_data(const MeshAxis& axis) { declarations_.same_data.push_back(axis); }

}  // namespace shoal
