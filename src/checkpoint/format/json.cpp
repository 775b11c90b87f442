#include "checkpoint/format/json.hpp"

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {

void check_json_limits(std::string_view text) {
  std::int64_t depth = 0;
  std::int64_t values = 1;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    // The parser would take a zero byte for the end of the text.
    if (c == '\0') fail(Kind::Damaged, "its JSON holds a zero byte");
    if (c == '"') quoted = !quoted;
    if (quoted) {
      if (c == '\\') ++i;
      continue;
    }
    const bool opens = c == '[' || c == '{';
    if (opens && ++depth > kMaxJsonDepth) fail(Kind::Damaged, "its JSON nests over ", kMaxJsonDepth, " levels deep");
    if (c == ']' || c == '}') --depth;
    if ((opens || c == ',') && ++values > kMaxJsonValues) {
      fail(Kind::Damaged, "its JSON holds over ", kMaxJsonValues, " values");
    }
  }
}

Json parse_json(std::string_view text) {
  check_json_limits(text);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    fail(Kind::Damaged, "its JSON is malformed or cut short at byte ", error.byte);
  } catch (const Json::exception&) {
    fail(Kind::Damaged, "its JSON holds a number that is out of range");
  }
}

const Json& member(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) fail(Kind::Damaged, "\"", key, "\" is missing");
  return *found;
}

const Json::object_t& as_object(const Json& value, std::string_view what) {
  if (!value.is_object()) fail(Kind::Damaged, what, " is not an object");
  return value.get_ref<const Json::object_t&>();
}

const Json::array_t& as_array(const Json& value, std::string_view what) {
  if (!value.is_array()) fail(Kind::Damaged, what, " is not a list");
  return value.get_ref<const Json::array_t&>();
}

const std::string& as_string(const Json& value, std::string_view what) {
  if (!value.is_string()) fail(Kind::Damaged, what, " is not a string");
  return value.get_ref<const std::string&>();
}

std::int64_t as_size(const Json& value, std::string_view what) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kMaxBytes) {
    fail(Kind::Damaged, what, " is not a whole number from 0 to 2^56");
  }
  return value.get<std::int64_t>();
}

TensorType read_type(const Json& object) {
  TensorType type{.dtype = as_string(member(object, "dtype"), "a dtype")};
  for (const Json& size : as_array(member(object, "shape"), "a shape")) {
    type.shape.push_back(as_size(size, "a dimension"));
  }
  type.elements();
  return type;
}

}  // namespace shoal::checkpoint
