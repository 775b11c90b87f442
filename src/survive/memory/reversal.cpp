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
using Bits =
    std::conditional_t<sizeof(T) == 8, std::uint64_t, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>>;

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

  [[gnu::always_inline]] Bits<T> parameter(T value, T average, T square) const {
    const Wide update =
        rate_ * static_cast<Wide>(average) / (std::sqrt(static_cast<Wide>(square)) * root_scale_ + eps_);
    return undecayed(static_cast<Wide>(value) + update, parameter_gain_);
  }
  [[gnu::always_inline]] Bits<T> average(T value, T gradient) const {
    return undecayed(static_cast<Wide>(value) - gradient_share_ * static_cast<Wide>(gradient), average_gain_);
  }
  [[gnu::always_inline]] Bits<T> square(T value, T gradient) const {
    const Wide wide = gradient;
    return undecayed(static_cast<Wide>(value) - square_share_ * wide * wide, square_gain_);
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

template <std::size_t Operand, class Word>
[[gnu::always_inline]] inline Word part_of_code(Word old, Word estimated) {
  constexpr Word kMost = kEscape[Operand];
  const Word off = old - estimated + kMost / 2;
  return (off < kMost ? off : kMost) << kShift[Operand];
}

template <class T>
[[gnu::always_inline]] inline void write_codes(const Tile& tile) {
  const Estimator<T> estimate(tile.settings);
  const T* const parameters = as<T>(tile.after[0]);
  const T* const averages = as<T>(tile.after[1]);
  const T* const squares = as<T>(tile.after[2]);
  const T* const gradients = reinterpret_cast<const T*>(tile.gradient);
  const Bits<T>* const old_parameters = as<Bits<T>>(tile.before[0]);
  const Bits<T>* const old_averages = as<Bits<T>>(tile.before[1]);
  const Bits<T>* const old_squares = as<Bits<T>>(tile.before[2]);
  std::uint8_t* const codes = tile.codes;
  const auto write = [&](std::int64_t first, std::int64_t count) __attribute__((always_inline)) {
#pragma omp simd
    for (std::int64_t at = first; at < first + count; ++at) {
      codes[at] = part_of_code<0>(old_parameters[at], estimate.parameter(parameters[at], averages[at], squares[at])) |
                  part_of_code<1>(old_averages[at], estimate.average(averages[at], gradients[at])) |
                  part_of_code<2>(old_squares[at], estimate.square(squares[at], gradients[at]));
    }
  };
  // All of this tile is in the cache, so the memory has time for the next chunk.
  constexpr std::int64_t kLine = 64 / sizeof(T);
  const std::int64_t ahead = tile.stride / static_cast<std::int64_t>(sizeof(T));
  const std::int64_t count = tile.count;
  std::int64_t first = 0;
  for (; first + 2 * kLine <= count; first += 2 * kLine) {
    for (const T* const operand : {parameters, averages, squares, gradients}) {
      __builtin_prefetch(operand + ahead + first, 0, 2);
      __builtin_prefetch(operand + ahead + first + kLine, 0, 2);
    }
    write(first, 2 * kLine);
  }
  write(first, count - first);
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void write_float_codes(const Tile& tile) {
  write_codes<float>(tile);
}

template <std::size_t Operand, class Word>
[[gnu::always_inline]] inline Word corrected(Word estimated, std::uint8_t code) {
  return estimated + (code >> kShift[Operand] & kEscape[Operand]) - kEscape[Operand] / 2;
}

template <class T>
[[gnu::always_inline]] inline void read_codes(const Tile& tile) {
  const Estimator<T> estimate(tile.settings);
  const T* const parameters = as<T>(tile.after[0]);
  const T* const averages = as<T>(tile.after[1]);
  const T* const squares = as<T>(tile.after[2]);
  const T* const gradients = reinterpret_cast<const T*>(tile.gradient);
  Bits<T>* const old_parameters = as<Bits<T>>(tile.before[0]);
  Bits<T>* const old_averages = as<Bits<T>>(tile.before[1]);
  Bits<T>* const old_squares = as<Bits<T>>(tile.before[2]);
  const std::uint8_t* const codes = tile.codes;
  const std::int64_t count = tile.count;
#pragma omp simd
  for (std::int64_t at = 0; at < count; ++at) {
    old_parameters[at] = corrected<0>(estimate.parameter(parameters[at], averages[at], squares[at]), codes[at]);
    old_averages[at] = corrected<1>(estimate.average(averages[at], gradients[at]), codes[at]);
    old_squares[at] = corrected<2>(estimate.square(squares[at], gradients[at]), codes[at]);
  }
}

#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void read_float_codes(const Tile& tile) {
  read_codes<float>(tile);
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
    case c10::kDouble:
      return body(double{});
    case c10::kBFloat16:
      return body(c10::BFloat16{});
    case c10::kHalf:
      return body(c10::Half{});
    default:
      return body(float{});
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
    std::is_same_v<T, float> ? read_float_codes(tile) : read_codes<T>(tile);
    for_each_escape<T>(tile, [&](T* old) {
      std::memcpy(static_cast<void*>(old), escapes, sizeof(T));
      escapes += sizeof(T);
    });
  });
}

}  // namespace shoal::survival
