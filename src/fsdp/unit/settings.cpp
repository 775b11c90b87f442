#include "fsdp/unit/settings.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace shoal::fsdp {
namespace {

template <typename Value>
void require_equal(std::span<const NamedOptions> units, const char* name, Value (*setting)(const UnitOptions&)) {
  const NamedOptions& first = units.front();
  std::ostringstream others;
  for (const NamedOptions& unit : units) {
    if (setting(unit.options) == setting(first.options)) continue;
    others << ", " << std::boolalpha << setting(unit.options) << " in " << unit_title(unit.name);
  }
  if (others.view().empty()) return;
  throw std::invalid_argument(c10::str(name, " must be equal across the units of a model, but it is ", std::boolalpha,
                                       setting(first.options), " in ", unit_title(first.name), others.str(), "."));
}

}  // namespace

std::string unit_title(const std::string& name) { return name.empty() ? "the root unit" : "unit '" + name + "'"; }

bool allows_sharing(const UnitOptions& options) {
  if (options.shared_weights) return *options.shared_weights;
  const char* variable = std::getenv("SHOAL_SHARED_WEIGHTS");
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty()) return true;
  if (value == "0" || value == "1") return value == "1";
  throw std::invalid_argument(c10::str("SHOAL_SHARED_WEIGHTS must be 0 or 1, not '", value, "'."));
}

void check_unit(std::span<const Parameter> parameters, const UnitOptions& options) {
  const MixedPrecision& precision = options.mixed_precision;
  for (const auto& dtype :
       {precision.param_dtype, precision.reduce_dtype, precision.output_dtype, precision.buffer_dtype}) {
    if (dtype && !c10::isFloatingType(*dtype)) {
      throw std::invalid_argument(c10::str("Mixed precision takes floating dtypes, not ", *dtype, "."));
    }
  }
  for (const Parameter& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    const auto refuse = [&name = parameter.names.at(0)](const char* reason) {
      throw std::invalid_argument(c10::str("Parameter '", name, "' cannot be sharded: ", reason));
    };
    if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
      refuse("it is not a dense tensor. List it among the ignored parameters.");
    }
    if (!tensor.is_leaf()) refuse("it is the result of a computation. Register a detached copy.");
    if (tensor.is_inference()) refuse("it was made in inference mode. Build the model outside it.");
    if (!tensor.is_meta() && tensor.numel() > 0) {
      try {
        tensor.const_data_ptr();
      } catch (const c10::Error&) {
        refuse("it has been sharded already.");
      }
    }
  }
}

c10::Device compute_device(std::span<const Parameter> parameters, const UnitOptions& options) {
  const auto real = std::ranges::find_if(parameters, [](const Parameter& p) { return !p.tensor.is_meta(); });
  const c10::Device device = options.device.value_or(real != parameters.end() ? real->tensor.device() : c10::kCPU);
  if (device.is_meta()) throw std::invalid_argument("A unit cannot compute on the meta device.");
  if (device.is_cpu()) return c10::kCPU;
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

void check_shared_settings(std::span<const NamedOptions> units) {
  require_equal<bool>(units, "limit_all_gathers", [](const UnitOptions& options) { return options.limit_all_gathers; });
  require_equal<bool>(units, "use_orig_params", [](const UnitOptions& options) { return options.use_orig_params; });
  require_equal<c10::Device>(units, "The device", [](const UnitOptions& options) { return options.device.value(); });
}

}  // namespace shoal::fsdp
