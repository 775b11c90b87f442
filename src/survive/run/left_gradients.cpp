#include "survive/run/left_gradients.hpp"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

namespace shoal::survival {
namespace {

constexpr std::array kLeftNames{"values", "zeros", "spent"};

const char* name_of(Left left) { return kLeftNames.at(static_cast<std::size_t>(left)); }

checkpoint::LocalTensor like(checkpoint::LocalTensor parameter, const at::Tensor& gradient) {
  parameter.tensor = gradient;
  parameter.is_parameter = parameter.left_out = parameter.resizable = false;
  return parameter;
}

at::ScalarType dtype_called(const std::string& name, at::ScalarType otherwise) {
  for (const at::ScalarType each : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
    if (name == c10::toString(each)) return each;
  }
  return otherwise;
}

}  // namespace

checkpoint::Document describe_gradients(const std::vector<checkpoint::LocalTensor>& model, const Gradients& gradients,
                                        SpentGradients* spent) {
  checkpoint::Document document;
  nlohmann::json kinds = nlohmann::json::object();
  for (const checkpoint::LocalTensor& parameter : gradients.empty() ? std::span(model).first(0) : model) {
    const auto found = gradients.find(parameter.slices.at(0).names.at(0));
    if (found == gradients.end()) continue;
    const at::Tensor gradient = found->second.detach().to_dense();
    const Left left = spent != nullptr && gradient.is_cpu() ? spent->presume_spent(gradient) : Left::Values;
    if (left == Left::Values) document.shards.push_back(like(parameter, gradient));
    for (const ShardSlice& slice : parameter.slices)
      kinds[slice.names.at(0)] = nlohmann::json::array({name_of(left), c10::toString(gradient.scalar_type())});
  }
  document.text = kinds.dump();
  return document;
}

RestoredGradients read_gradients(const checkpoint::Loaded& loaded, const std::vector<checkpoint::LocalTensor>& model) {
  RestoredGradients restored;
  if (!loaded.documents.contains(kGradientsName)) return restored;
  const nlohmann::json kinds = nlohmann::json::parse(loaded.documents.at(kGradientsName).text);
  for (const checkpoint::LocalTensor& parameter : model) {
    const std::string& name = parameter.slices.at(0).names.at(0);
    if (!kinds.contains(name)) continue;
    const at::ScalarType dtype = dtype_called(kinds[name].at(1), parameter.tensor.scalar_type());
    const at::Tensor gradient = at::zeros(parameter.tensor.sizes(), parameter.tensor.options().dtype(dtype));
    restored.all[name] = gradient;
    if (kinds[name].at(0) == name_of(Left::Values)) loaded.fill(kGradientsName, like(parameter, gradient));
    if (kinds[name].at(0) == name_of(Left::Spent)) restored.lost.push_back(gradient);
  }
  return restored;
}

}  // namespace shoal::survival
