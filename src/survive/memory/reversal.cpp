#include "survive/memory/reversal.hpp"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace shoal::survival {
namespace {

/// Where an operand's part of a code starts, and its largest value, which stands for an escape. The average is the
/// hardest to estimate, since its terms may cancel.
constexpr std::array<unsigned, kChangedOperands> kShift{0, 4, 2};
constexpr std::array<unsigned, kChangedOperands> kEscape{3, 15, 3};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t,
                                std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>>;

/// Both directions must round alike, so this uses only operations that IEEE 754 fixes, and none is contracted.
template <class T>
class Estimator {
 public:
  explicit Estimator(const fsdp::AdamSettings& settings)
      : rate_(settings.lr / (1 - std::pow(settings.beta1, settings.step))),
        root_scale_(1 / std::sqrt(1 - std::pow(settings.beta2, settings.step))),
        eps_(settings.eps),
        gradient_share_((1 - settings.beta1) * (settings.maximize ? -1 : 1)),
        square_share_(1 - settings.beta2),
        parameter_gain_(gain(static_cast<Wide>(1 - settings.lr * settings.weight_decay))),
        average_gain_(gain(1.0 - static_cast<Wide>(1 - settings.beta1))),
        square_gain_(gain(static_cast<Wide>(settings.beta2))) {}

  [[gnu::always_inline]] std::array<Bits<T>, kChangedOperands> operator()(T parameter, T average, T square,
                                                                          T gradient) const {
    const Wide m = average;
    const Wide v = square;
    const Wide g = gradient;
    return {undecayed(static_cast<Wide>(parameter) + rate_ * m / (std::sqrt(v) * root_scale_ + eps_), parameter_gain_),
            undecayed(m - gradient_share_ * g, average_gain_), undecayed(v - square_share_ * g * g, square_gain_)};
  }

 private:
  using Wide = std::conditional_t<sizeof(T) == 8, double, float>;

  static double gain(double decay) { return 1 / decay - 1; }

  /// Adding a small product rounds less than multiplying by a reciprocal. The bits of a NaN are not fixed.
  [[gnu::always_inline]] static Bits<T> undecayed(Wide value, Wide gain) {
    const Wide old = value + value * gain;
    return std::bit_cast<Bits<T>>(static_cast<T>(std::isnan(old) ? Wide{0} : old));
  }

  Wide rate_, root_scale_, eps_, gradient_share_, square_share_, parameter_gain_, average_gain_, square_gain_;
};

template <class T>
T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

template <class T>
[[gnu::always_inline]] inline void write_codes(const Tile& tile) {
  const Estimator<T> estimate(tile.settings);
  const std::array after{as<T>(tile.after[0]), as<T>(tile.after[1]), as<T>(tile.after[2])};
  const std::array before{as<T>(tile.before[0]), as<T>(tile.before[1]), as<T>(tile.before[2])};
  const T* const gradient = reinterpret_cast<const T*>(tile.gradient);
  std::uint8_t* const codes = tile.codes;
#pragma omp simd
  for (std::int64_t index = 0; index < tile.count; ++index) {
    const auto [parameter, average, square] = estimate(after[0][index], after[1][index], after[2][index], gradient[index]);
    const auto part = [](T old, Bits<T> estimated, unsigned escape) {
      const Bits<T> off = std::bit_cast<Bits<T>>(old) - estimated + escape / 2;
      return off < escape ? off : static_cast<Bits<T>>(escape);
    };
    codes[index] = part(before[0][index], parameter, kEscape[0]) << kShift[0] |
                   part(before[1][index], average, kEscape[1]) << kShift[1] |
                   part(before[2][index], square, kEscape[2]) << kShift[2];
  }
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void write_float_codes(const Tile& tile) {
  write_codes<float>(tile);
}

/// Calls `visit` with the address of each old value that is an escape. It looks at eight codes at once.
template <class T, class Visit>
void for_each_escape(const Tile& tile, Visit visit) {
  constexpr std::array<std::size_t, 8> kOperandAt{0, 0, 2, 2, 1, 1, 1, 1};
  for (std::int64_t first = 0; first < tile.count; first += 8) {
    std::uint64_t word = 0;
    first + 8 <= tile.count ? std::memcpy(&word, tile.codes + first, 8)
                            : std::memcpy(&word, tile.codes + first, tile.count - first);
    const std::uint64_t pairs = word & word >> 1;
    std::uint64_t marks = (pairs & 0x0505050505050505) | (pairs & pairs >> 2 & 0x1010101010101010);
    for (; marks != 0; marks &= marks - 1) {
      const int bit = std::countr_zero(marks);
      visit(as<T>(tile.before[kOperandAt[bit % 8]]) + first + bit / 8);
    }
  }
}

/// A thread may have been told to flush denormal numbers, and the one that decodes not.
template <class Body>
void for_dtype(c10::ScalarType dtype, Body body) {
  std::fenv_t modes;
  std::fegetenv(&modes);
  const auto restore = c10::make_scope_exit([&] { std::fesetenv(&modes); });
  std::fesetenv(FE_DFL_ENV);
  switch (dtype) {
    case c10::kDouble: return body(double{});
    case c10::kBFloat16: return body(c10::BFloat16{});
    case c10::kHalf: return body(c10::Half{});
    default: return body(float{});
  }
}

}  // namespace

std::int64_t encode_step(const Tile& tile, std::byte* escapes) {
  std::byte* next = escapes;
  for_dtype(tile.dtype, [&]<class T>(T /*kind*/) {
    std::is_same_v<T, float> ? write_float_codes(tile) : write_codes<T>(tile);
    for_each_escape<T>(tile, [&](const T* old) { next = static_cast<std::byte*>(mempcpy(next, old, sizeof(T))); });
  });
  return next - escapes;
}

void decode_step(const Tile& tile, const std::byte* escapes) {
  for_dtype(tile.dtype, [&]<class T>(T /*kind*/) {
    const Estimator<T> estimate(tile.settings);
    const auto after = [&](std::size_t operand, std::int64_t index) { return as<T>(tile.after[operand])[index]; };
    for (std::int64_t index = 0; index < tile.count; ++index) {
      const auto estimated = estimate(after(0, index), after(1, index), after(2, index),
                                      reinterpret_cast<const T*>(tile.gradient)[index]);
      for (std::size_t operand = 0; operand < kChangedOperands; ++operand) {
        const Bits<T> old =
            estimated[operand] + (tile.codes[index] >> kShift[operand] & kEscape[operand]) - kEscape[operand] / 2;
        as<T>(tile.before[operand])[index] = std::bit_cast<T>(old);
      }
    }
    for_each_escape<T>(tile, [&](T* old) {
      std::memcpy(static_cast<void*>(old), escapes, sizeof(T));
      escapes += sizeof(T);
    });
  });
}

}  // namespace shoal::survival
