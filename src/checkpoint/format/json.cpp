#include "checkpoint/format/json.hpp"

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

/// Visits the characters outside strings, each with the number of lists and objects that are open before it. Returns
/// the place of the first for which `is_wanted` says so.
template <typename Predicate>
std::size_t find_unquoted(std::string_view text, const Predicate& is_wanted) {
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      if (c == '\\') ++i;
      continue;
    }
    if (is_wanted(c, depth)) return i;
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
  }
  return text.npos;
}

/// The first `mark` that is neither in a string nor in a nested value.
std::size_t find_outermost(std::string_view text, char mark) {
  return find_unquoted(text, [mark](char c, std::int64_t depth) { return c == mark && depth == 0; });
}

/// Returns false unless the text stands between those brackets.
bool split(std::string_view text, char opening, char closing, const std::function<void(std::string_view)>& visit) {
  text = trimmed(text);
  if (!text.starts_with(opening) || !text.ends_with(closing)) return false;
  text = trimmed(text.substr(1, text.size() - 2));
  if (text.empty()) return true;
  for (auto comma = find_outermost(text, ','); comma != text.npos; comma = find_outermost(text, ',')) {
    visit(text.substr(0, comma));
    text.remove_prefix(comma + 1);
  }
  visit(text);
  return true;
}

}  // namespace

void check_json_limits(std::string_view text, std::int64_t max_values) {
  // The parser would take a zero byte for the end of the text.
  if (text.find('\0') != text.npos) fail(Kind::Damaged, "its JSON holds a zero byte");
  std::int64_t values = 1;
  find_unquoted(text, [&](char c, std::int64_t depth) {
    const bool opens = c == '[' || c == '{';
    if (opens && depth >= kMaxJsonDepth) fail(Kind::Damaged, "its JSON nests over ", kMaxJsonDepth, " levels deep");
    return (opens || c == ',') && ++values > max_values;
  });
  if (values > max_values) fail(Kind::Damaged, "its JSON holds over ", max_values, " values");
}

Json parse_json(std::string_view text, std::int64_t max_values) {
  check_json_limits(text, max_values);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    fail(Kind::Damaged, "its JSON is malformed or cut short at byte ", error.byte);
  } catch (const Json::exception&) {
    fail(Kind::Damaged, "its JSON holds a number that is out of range");
  }
}

void for_each_item(std::string_view list, std::string_view what, const std::function<void(std::string_view)>& visit) {
  if (!split(list, '[', ']', visit)) fail(Kind::Damaged, what, " is not a list");
}

void for_each_member(std::string_view object, const std::function<void(const std::string&, std::string_view)>& visit) {
  const auto visit_member = [&](std::string_view text) {
    const auto colon = find_outermost(text, ':');
    if (colon == text.npos) fail(Kind::Damaged, "its JSON has a member without a value");
    const Json key = parse_json(text.substr(0, colon), 1);
    visit(as_string(key, "a key"), text.substr(colon + 1));
  };
  if (!split(object, '{', '}', visit_member)) fail(Kind::Damaged, "its JSON is not an object");
}

std::string json_string(const std::string& text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  return std::ranges::all_of(text, is_plain) ? '"' + text + '"' : Json(text).dump();
}

std::string json_strings(const std::vector<std::string>& texts) {
  std::string list = "[";
  for (const std::string& text : texts) (list += list.size() > 1 ? "," : "") += json_string(text);
  return list += ']';
}

std::string json_numbers(const std::vector<std::int64_t>& numbers) {
  std::string list = "[";
  for (const std::int64_t number : numbers) (list += list.size() > 1 ? "," : "") += std::to_string(number);
  return list += ']';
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

Shape as_sizes(const Json& value, std::string_view what) {
  Shape sizes;
  for (const Json& size : as_array(value, what)) sizes.push_back(as_size(size, "a size or an index"));
  return sizes;
}

TensorType read_type(const Json& object) {
  TensorType type{as_string(member(object, "dtype"), "a dtype"), as_sizes(member(object, "shape"), "a shape")};
  type.elements();
  return type;
}

}  // namespace shoal::checkpoint
