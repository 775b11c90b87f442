#include "survive/store/table.hpp"

#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace shoal::survival {
namespace {

constexpr std::size_t kLengthBytes = 4;
constexpr std::size_t kLongestMessage = std::size_t{64} << 20;

std::string after_its_length(const std::string& bytes) {
  if (bytes.size() > kLongestMessage) throw std::invalid_argument("A value for the job's store has over 64 MiB.");
  std::string framed;
  for (std::size_t index = 0; index < kLengthBytes; ++index) framed += static_cast<char>(bytes.size() >> 8 * index);
  return framed + bytes;
}

std::optional<std::string_view> take_counted(std::string_view& bytes) {
  if (bytes.size() < kLengthBytes) return std::nullopt;
  std::size_t length = 0;
  for (std::size_t index = kLengthBytes; index-- > 0;) length = length << 8U | static_cast<std::uint8_t>(bytes[index]);
  if (length > kLongestMessage) throw std::invalid_argument("a store's message is too long");
  if (bytes.size() < kLengthBytes + length) return std::nullopt;
  const std::string_view counted = bytes.substr(kLengthBytes, length);
  bytes.remove_prefix(kLengthBytes + length);
  return counted;
}

}  // namespace

std::string encode_fields(const Fields& fields) {
  std::string body;
  for (const std::string& field : fields) body += after_its_length(field);
  return after_its_length(body);
}

std::optional<Fields> take_fields(std::string& bytes) {
  std::string_view rest = bytes;
  std::optional<std::string_view> body = take_counted(rest);
  if (!body) return std::nullopt;
  Fields fields;
  while (!body->empty()) {
    const std::optional<std::string_view> field = take_counted(*body);
    if (!field) throw std::invalid_argument("a store's message ends inside a field");
    fields.emplace_back(*field);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return fields;
}

Fields Table::answer(const Fields& request) {
  const std::string& operation = request.at(0);
  if (operation == "count") return {std::to_string(values_.size())};
  if (operation == "get") {
    Fields found;
    for (auto key = request.begin() + 1; key != request.end(); ++key) {
      if (!values_.contains(*key)) return {};
      found.push_back(values_.at(*key));
    }
    return found;
  }
  const std::string& key = request.at(1);
  if (operation == "delete") return values_.erase(key) > 0 ? Fields{key} : Fields{};
  const std::string& value = request.at(2);
  if (operation == "set") {
    values_[key] = value;
    return {};
  }
  if (operation == "add") {
    const std::uint64_t before = values_.contains(key) ? std::stoll(values_.at(key)) : 0;
    return {values_[key] = std::to_string(static_cast<std::int64_t>(before + std::stoll(value)))};
  }
  if (operation != "compare") throw std::invalid_argument("a store's request has an unknown operation");
  const std::string& desired = request.at(3);
  if (!values_.contains(key) && !value.empty()) return {value};
  if (values_[key] == value) values_[key] = desired;
  return {values_[key]};
}

}  // namespace shoal::survival
