#pragma once

#include "checkpoint/format/json.hpp"
#include "checkpoint/format/recipe.hpp"

namespace shoal::checkpoint {

/// Checks that every step stays inside its inputs. Whether the sources have the shapes given is left to the caller.
Recipe parse_recipe(const Json& json);

}  // namespace shoal::checkpoint
