#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/tensor.hpp"

/// JSON from files that may be damaged or hostile. Every fault is a CheckpointError.
namespace shoal::checkpoint {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 64;
inline constexpr std::int64_t kMaxJsonValues = std::int64_t{1} << 25;

/// Checks the limits above without building anything.
void check_json_limits(std::string_view text, std::int64_t max_values = kMaxJsonValues);
Json parse_json(std::string_view text, std::int64_t max_values = kMaxJsonValues);

/// These cut a long list or object into the texts of its values, which take far less memory than a parsed whole.
void for_each_item(std::string_view list, std::string_view what, const std::function<void(std::string_view)>& visit);
void for_each_member(std::string_view object, const std::function<void(const std::string&, std::string_view)>& visit);

/// For text with an entry for each tensor, which is several times faster to join than to build as Json.
std::string json_string(const std::string& text);
std::string json_strings(const std::vector<std::string>& texts);
std::string json_numbers(const std::vector<std::int64_t>& numbers);

const Json& member(const Json& object, const char* key);

/// `what` names the value in the error.
const Json::object_t& as_object(const Json& value, std::string_view what);
const Json::array_t& as_array(const Json& value, std::string_view what);
const std::string& as_string(const Json& value, std::string_view what);
/// A whole number from 0 to kMaxBytes.
std::int64_t as_size(const Json& value, std::string_view what);
Shape as_sizes(const Json& value, std::string_view what);

/// Reads the members "dtype" and "shape".
TensorType read_type(const Json& object);

}  // namespace shoal::checkpoint
