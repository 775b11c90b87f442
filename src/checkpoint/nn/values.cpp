#include "checkpoint/nn/values.hpp"

#include <ATen/core/jit_type.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <stdexcept>
#include <string>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

Json tagged(const char* tag, Json payload) { return Json::object({{tag, std::move(payload)}}); }

Json encode_all(c10::ArrayRef<c10::IValue> values, std::vector<at::Tensor>& tensors, int depth) {
  Json list = Json::array();
  for (const c10::IValue& value : values) list.push_back(encode_value(value, tensors, depth + 1));
  return list;
}

Json encode_dict(const c10::impl::GenericDict& dict, std::vector<at::Tensor>& tensors, int depth) {
  Json pairs = Json::array();
  for (const auto& item : dict) pairs.push_back(encode_all({item.key(), item.value()}, tensors, depth));
  Json members = Json::object();
  for (const Json& pair : pairs) {
    if (!pair[0].is_string() || as_string(pair[0], "a key").starts_with('$')) return tagged("$dict", pairs);
    members[as_string(pair[0], "a key")] = pair[1];
  }
  return members;
}

c10::impl::GenericDict any_dict() { return c10::impl::GenericDict(c10::AnyType::get(), c10::AnyType::get()); }

c10::IValue decode_pairs(const Json& pairs, const std::vector<at::Tensor>& tensors) {
  auto dict = any_dict();
  for (const Json& pair : as_array(pairs, "a dict")) {
    const c10::IValue key = decode_value(pair.at(0), tensors);
    // LibTorch hashes no other keys, so such a dict stays a list of pairs.
    if (!key.isInt() && !key.isString() && !key.isDouble() && !key.isBool()) return decode_value(pairs, tensors);
    dict.insert_or_assign(key, decode_value(pair.at(1), tensors));
  }
  return dict;
}

c10::IValue decode_tagged(const std::string& tag, const Json& payload, const std::vector<at::Tensor>& tensors) {
  if (tag == "$tensor" || tag == "$array") return tensors.at(as_size(payload, "a tensor's number"));
  if (tag == "$float") return std::stod(as_string(payload, "a float"));
  if (tag == "$tuple") return c10::ivalue::Tuple::create(decode_value(payload, tensors).toListRef().vec());
  if (tag == "$dict" || tag == "$counter") return decode_pairs(payload, tensors);
  if (tag == "$set" || tag == "$bytes" || tag == "$int") return decode_value(payload, tensors);
  if (tag == "$scalar") {
    const Json& dtype = payload.at(0);
    const auto floating = dtype == "float32" ? at::kFloat : at::kDouble;
    return at::scalar_tensor(decode_value(payload.at(1), tensors).toScalar(), dtype == "int64" ? at::kLong : floating);
  }
  fail(Kind::Unfit, "a saved value has the tag ", tag, ", which this Shoal does not know; upgrade Shoal");
}

}  // namespace

Json encode_value(const c10::IValue& value, std::vector<at::Tensor>& tensors, int depth) {
  if (depth > kMaxJsonDepth) throw std::invalid_argument("a value to save nests too deeply, or contains itself");
  if (value.isNone()) return nullptr;
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble()) {
    const double number = value.toDouble();
    if (std::isfinite(number)) return number;
    return tagged("$float", std::isnan(number) ? "nan" : std::to_string(number));
  }
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return nullptr;
    tensors.push_back(value.toTensor());
    return tagged("$tensor", tensors.size() - 1);
  }
  if (value.isList()) return encode_all(value.toListRef(), tensors, depth);
  if (value.isTuple()) return tagged("$tuple", encode_all(value.toTupleRef().elements().asArrayRef(), tensors, depth));
  if (value.isGenericDict()) return encode_dict(value.toGenericDict(), tensors, depth);
  throw std::invalid_argument("a checkpoint cannot hold a value of the kind " + value.tagKind());
}

c10::IValue decode_value(const Json& json, const std::vector<at::Tensor>& tensors) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const Json& item : json) list.push_back(decode_value(item, tensors));
    return list;
  }
  if (json.size() == 1 && json.begin().key().starts_with('$')) {
    return decode_tagged(json.begin().key(), json.begin().value(), tensors);
  }
  auto dict = any_dict();
  for (const auto& [key, item] : as_object(json, "a value")) dict.insert(key, decode_value(item, tensors));
  return dict;
}

}  // namespace shoal::checkpoint
