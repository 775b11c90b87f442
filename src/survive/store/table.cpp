#include "survive/store/table.hpp"

#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "comm/codec.hpp"

namespace shoal::survival {

std::optional<Fields> take_fields(std::string& bytes) {
  std::string_view rest = bytes;
  std::optional<Fields> fields = comm::codec::take_frame<Fields>(rest, kLongestFrame);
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
