#include "checkpoint/stage_union.hpp"

#include <algorithm>
#include <set>
#include <string>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

/// The number of the tensor that `value` stands for, if it does.
template <typename Value>
Value* reference_in(Value& value) {
  const bool refers = value.is_object() && value.size() == 1 && (value.contains("$tensor") || value.contains("$array"));
  return refers ? &*value.begin() : nullptr;
}

const at::Tensor& referred(const Json& number, const std::vector<at::Tensor>& tensors) {
  const auto index = as_size(number, "the number of a tensor");
  if (index >= std::ssize(tensors)) fail(Kind::Damaged, "it refers to a tensor that is not there");
  return tensors[index];
}

/// Moves the tensors that `value` refers to from one list to the other.
void move_references(Json& value, const std::vector<at::Tensor>& from, std::vector<at::Tensor>& to) {
  if (Json* number = reference_in(value)) {
    to.push_back(referred(*number, from));
    *number = to.size() - 1;
  } else if (value.is_structured()) {
    for (Json& inner : value) move_references(inner, from, to);
  }
}

bool mean_the_same(Json a, const std::vector<at::Tensor>& of_a, Json b, const std::vector<at::Tensor>& of_b) {
  std::vector<at::Tensor> in_a;
  std::vector<at::Tensor> in_b;
  move_references(a, of_a, in_a);
  move_references(b, of_b, in_b);
  return a == b && std::ranges::equal(in_a, in_b, [](const at::Tensor& x, const at::Tensor& y) {
           return x.dtype() == y.dtype() && x.equal(y);
         });
}

/// All that does not belong to a parameter.
Json without_parameters(Json saved) {
  as_object(member(saved, "state"), "state");
  saved.erase("state");
  saved.erase("share");
  as_array(member(saved, "groups"), "groups");
  for (Json& group : saved["groups"]) {
    as_array(member(group, "parameters"), "parameters");
    group.erase("parameters");
  }
  return saved;
}

}  // namespace

bool StageUnion::add(const Document& document) {
  Json stage = parse_json(document.text);
  const Json settings = without_parameters(stage);
  if (saved.is_null()) {
    move_references(stage, document.tensors, tensors);
    saved = std::move(stage);
    return true;
  }
  if (!mean_the_same(settings, document.tensors, without_parameters(saved), tensors)) return false;
  for (std::size_t number = 0; number < stage["groups"].size(); ++number) {
    Json& members = saved["groups"][number]["parameters"];
    const std::set<Json> known(members.begin(), members.end());
    for (const Json& member : stage["groups"][number]["parameters"]) {
      const std::string& name = as_string(member, "a parameter");
      Json state = stage["state"].value(name, Json());
      const Json earlier = saved["state"].value(name, Json());
      // A share lists all parameters, and has the state of some.
      const bool is_known = known.contains(member);
      if (is_known && !(stage.contains("share") && (state.is_null() || earlier.is_null()))) {
        if (!mean_the_same(state, document.tensors, earlier, tensors)) return false;
        continue;
      }
      if (!is_known && !earlier.is_null()) return false;
      if (!is_known) members.push_back(member);
      move_references(state, document.tensors, tensors);
      if (!state.is_null()) saved["state"][name] = std::move(state);
    }
  }
  return true;
}

}  // namespace shoal::checkpoint
