#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

/// The one way in which messages become bytes, for processes of one build.
///
/// A struct lists its members in `auto fields() { return std::tie(...); }`, and they travel in that order. One of
/// integers alone need not. An enum has an `is_valid` beside it. Numbers are as in memory. A string, container,
/// optional or variant begins with four bytes for its size or its alternative. Decoding takes any bytes, and allocates
/// only for those that it has.
namespace shoal::comm::codec {
namespace detail {

struct Encoder {
  std::string bytes;

  template <class T>
  void put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      std::apply([&](const auto&... item) { (put(item), ...); }, value);
    } else if constexpr (requires { value.begin(); }) {
      put_size(value.size());
      for (const auto& item : value) put(item);
    } else if constexpr (requires(T changeable) { changeable.fields(); }) {
      put(const_cast<T&>(value).fields());
    } else if constexpr (!std::is_empty_v<T>) {
      static_assert(std::has_unique_object_representations_v<T>, "it needs fields()");
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }
  void put(const std::string& text) {
    put_size(text.size());
    bytes += text;
  }
  template <class T>
  void put(const std::optional<T>& item) {
    put_size(item ? 1 : 0);
    if (item) put(*item);
  }
  template <class... Ts>
  void put(const std::variant<Ts...>& choice) {
    put_size(choice.index());
    std::visit([&](const auto& alternative) { put(alternative); }, choice);
  }
  void put_size(std::size_t size) { put(static_cast<std::uint32_t>(size)); }
};

struct Decoder {
  std::string_view rest;
  bool ok = true;

  template <class T>
  void get(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      if (const std::string_view bytes = take(sizeof value); ok) std::memcpy(&value, bytes.data(), sizeof value);
      if constexpr (std::is_enum_v<T>) ok = ok && is_valid(value);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      std::apply([&](auto&... item) { (get(item), ...); }, value);
    } else if constexpr (requires { value.fields(); }) {
      auto fields = value.fields();
      get(fields);
    } else if constexpr (!std::is_empty_v<T>) {
      static_assert(std::has_unique_object_representations_v<T>, "it needs fields()");
      if (const std::string_view bytes = take(sizeof value); ok) std::memcpy(&value, bytes.data(), sizeof value);
    }
  }
  void get(bool& value) { value = next<std::uint8_t>() != 0; }
  void get(std::string& text) { text = take(get_size()); }
  template <class T>
  void get(std::vector<T>& items) {
    for (std::size_t left = get_size(); ok && left > 0; --left) get(items.emplace_back());
  }
  template <class T>
  void get(std::set<T>& items) {
    for (std::size_t left = get_size(); ok && left > 0; --left) items.insert(next<T>());
  }
  template <class Key, class T>
  void get(std::map<Key, T>& items) {
    for (std::size_t left = get_size(); ok && left > 0; --left) items.insert(next<std::pair<Key, T>>());
  }
  template <class T>
  void get(std::optional<T>& item) {
    if (get_size() != 0) get(item.emplace());
  }
  template <class... Ts>
  void get(std::variant<Ts...>& choice) {
    std::size_t left = get_size();
    ok = ok && left < sizeof...(Ts);
    ((left-- == 0 ? get(choice.template emplace<Ts>()) : void()), ...);
  }

  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }
  std::size_t get_size() { return next<std::uint32_t>(); }
  std::string_view take(std::size_t size) {
    ok = ok && size <= rest.size();
    return ok ? std::exchange(rest, rest.substr(size)).substr(0, size) : "";
  }
};

}  // namespace detail

template <class T>
std::string encode(const T& value) {
  detail::Encoder encoder;
  encoder.put(value);
  return std::move(encoder.bytes);
}

/// Nothing unless the bytes are exactly one T.
template <class T>
std::optional<T> decode(std::string_view bytes) {
  detail::Decoder decoder{bytes};
  std::optional<T> value = decoder.next<T>();
  return decoder.ok && decoder.rest.empty() ? std::move(value) : std::nullopt;
}

/// With its length in front, for a connection that does not keep messages apart.
template <class T>
std::string frame(const T& value) {
  return codec::encode(codec::encode(value));
}

/// Removes the first frame from `bytes`, if all of it is there. Throws std::invalid_argument if it is no T, or is
/// longer than `limit`.
template <class T>
std::optional<T> take_frame(std::string_view& bytes, std::size_t limit) {
  detail::Decoder decoder{bytes};
  const std::size_t length = decoder.get_size();
  if (length > limit) throw std::invalid_argument("a message is too long");
  const std::string_view content = decoder.take(length);
  if (!decoder.ok) return std::nullopt;
  std::optional<T> value = codec::decode<T>(content);
  if (!value) throw std::invalid_argument("a message is malformed");
  bytes = decoder.rest;
  return value;
}

}  // namespace shoal::comm::codec
