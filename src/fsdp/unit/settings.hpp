#pragma once

#include <span>
#include <string>

#include "fsdp/unit/parameter.hpp"
#include "shoal/fsdp/options.hpp"

// Checks of what users ask for. They throw std::invalid_argument, and neither communicate nor change anything.
namespace shoal::fsdp {

struct NamedOptions {
  std::string name;
  UnitOptions options;
};

/// For messages: "unit 'blocks.0'".
std::string unit_title(const std::string& name);

/// The device that UnitOptions::device stands for, with its index.
c10::Device compute_device(std::span<const Parameter> parameters, const UnitOptions& options);

/// UnitOptions::shared_weights, or else what the environment says, or else true.
bool allows_sharing(const UnitOptions& options);

void check_unit(std::span<const Parameter> parameters, const UnitOptions& options);

/// For the settings that must be equal across the units of a root.
void check_shared_settings(std::span<const NamedOptions> units);

}  // namespace shoal::fsdp
