#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace shoal::comm {

/// A floating format of 8 or 16 bits, converted one value at a time.
struct SmallFloat {
  enum class Specials : std::uint8_t {
    Ieee,       ///< The top exponent holds infinity and NaN.
    TopIsNan,   ///< No infinity, and the largest magnitude is NaN.
    ZeroIsNan,  ///< No infinity, and negative zero is NaN.
  };

  int bits;
  int fraction_bits;
  int bias;
  Specials specials;

  float decode(std::uint32_t code) const {
    const std::uint32_t magnitude = code & (sign_bit() - 1);
    if (specials == Specials::ZeroIsNan && code == sign_bit()) return std::numeric_limits<float>::quiet_NaN();
    if (magnitude > largest() + (specials == Specials::Ieee ? 1 : 0)) return std::numeric_limits<float>::quiet_NaN();
    float value = std::numeric_limits<float>::infinity();
    if (magnitude <= largest()) {
      const int exponent = std::max(1, static_cast<int>(magnitude >> fraction_bits));
      const std::uint32_t significand = magnitude - (static_cast<std::uint32_t>(exponent - 1) << fraction_bits);
      value = std::ldexp(static_cast<float>(significand), exponent - bias - fraction_bits);
    }
    return code == magnitude ? value : -value;
  }

  /// Rounds to nearest even. What is too large becomes infinity, or NaN in a format without it.
  std::uint32_t encode(float value) const {
    const std::uint32_t nan = specials == Specials::ZeroIsNan ? sign_bit() : sign_bit() - 1;
    if (std::isnan(value)) return nan;
    std::uint32_t magnitude = largest() + 1;
    if (std::isfinite(value)) {
      const int exponent = value == 0 ? 1 : std::max(1, std::ilogb(value) + bias);
      const float significand = std::nearbyint(std::ldexp(std::abs(value), fraction_bits + bias - exponent));
      const auto code =
          (static_cast<std::uint32_t>(exponent - 1) << fraction_bits) + static_cast<std::uint32_t>(significand);
      magnitude = std::min(magnitude, code);
    }
    if (magnitude > largest() && specials != Specials::Ieee) return nan;
    if (magnitude == 0 && specials == Specials::ZeroIsNan) return 0;
    return std::signbit(value) ? magnitude | sign_bit() : magnitude;
  }

 private:
  std::uint32_t sign_bit() const { return 1U << (bits - 1); }

  std::uint32_t largest() const {
    if (specials == Specials::Ieee) return sign_bit() - (1U << fraction_bits) - 1;
    return sign_bit() - (specials == Specials::TopIsNan ? 2 : 1);
  }
};

}  // namespace shoal::comm
