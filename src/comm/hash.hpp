#pragma once

#include <cstdint>
#include <string_view>

namespace shoal::comm {

/// A 64-bit digest that is the same on every host. It tells honest values apart, and is no defence against forgery.
class Hash {
 public:
  Hash& add(std::uint64_t value) {
    state_ = (state_ ^ value) * 0x9e3779b97f4a7c15U;
    state_ = (state_ ^ (state_ >> 29)) * 0xbf58476d1ce4e5b9U;
    state_ ^= state_ >> 32;
    return *this;
  }

  Hash& add(std::string_view text) {
    for (std::size_t at = 0; at < text.size(); at += 8) {
      std::uint64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), 8, at);
      add(word);
    }
    return add(text.size());
  }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0x6c616f6873U;
};

}  // namespace shoal::comm
