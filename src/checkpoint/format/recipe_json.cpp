#include "checkpoint/format/recipe_json.hpp"

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

void check_view(const Recipe& view) {
  if (view.strides.size() != view.shape.size()) fail(Kind::Damaged, "a view lacks a stride for each dimension");
  if (view.elements() == 0) return;
  auto room = view.inputs[0].elements() - view.offset - 1;
  for (std::size_t i = 0; room >= 0 && i < view.shape.size(); ++i) {
    const auto steps = view.shape[i] - 1;
    room = steps > 0 && view.strides[i] > room / steps ? -1 : room - steps * view.strides[i];
  }
  if (room < 0) fail(Kind::Damaged, "a view reaches beyond its input");
}

void check_join(const Recipe& join) {
  if (join.dimension >= join.shape.size()) fail(Kind::Damaged, "a join has no dimension ", join.dimension);
  auto left = join.shape[join.dimension];
  for (const Recipe& input : join.inputs) {
    Shape stretched = input.shape;
    if (stretched.size() == join.shape.size()) {
      left -= std::exchange(stretched[join.dimension], join.shape[join.dimension]);
    }
    if (stretched != join.shape || left < 0) fail(Kind::Damaged, "an input of a join does not fit it");
  }
  if (left != 0) fail(Kind::Damaged, "the inputs of a join do not fill it");
}

}  // namespace

Recipe parse_recipe(const Json& json) {
  Recipe recipe{.shape = as_sizes(member(json, "shape"), "a shape")};
  // Keeps the bytes of the widest dtype within the limit.
  TensorType{"C128", recipe.shape}.elements();
  if (json.contains("source")) {
    recipe.source = as_string(json["source"], "a source");
  } else if (json.contains("zeros")) {
    recipe.step = Recipe::Step::Zeros;
  } else if (json.contains("view")) {
    recipe.step = Recipe::Step::View;
    recipe.inputs.push_back(parse_recipe(json["view"]));
    recipe.offset = as_size(member(json, "offset"), "an offset");
    recipe.strides = as_sizes(member(json, "strides"), "strides");
    check_view(recipe);
  } else if (json.contains("join")) {
    recipe.step = Recipe::Step::Join;
    for (const Json& input : as_array(json["join"], "a join")) recipe.inputs.push_back(parse_recipe(input));
    recipe.dimension = as_size(member(json, "dimension"), "a dimension");
    check_join(recipe);
  } else {
    fail(Kind::Unfit, "a recipe has a step that this Shoal does not know; upgrade Shoal");
  }
  return recipe;
}

}  // namespace shoal::checkpoint
