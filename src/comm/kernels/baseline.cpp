// 128-bit vectors with no instruction beyond the architecture's baseline: SSE2 on x86-64, NEON on AArch64.

#include "comm/kernels/vector_kernels.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace shoal::comm {
namespace {

struct Baseline {
  static constexpr std::size_t kBytes = 16;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<std::uint32_t, kBytes>::Type;
  using Halves = VectorOf<std::uint16_t, kBytes / 2>::Type;

  static Words extend(Halves halves) { return __builtin_convertvector(halves, Words); }
  static Halves truncate(Words words) { return __builtin_convertvector(words, Halves); }

  static Floats widen(Halves halves) {
    const Words bits = extend(halves);
    const Words magnitude = bits & 0x7fffU;
    const Words normal = (magnitude << 13) + (112U << 23);
    const Words special = (magnitude << 13) | 0x7f800000U;
    const auto subnormal = __builtin_bit_cast(Words, __builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    const Words finite = magnitude < 0x400U ? subnormal : normal;
    return __builtin_bit_cast(Floats, (magnitude >= 0x7c00U ? special : finite) | ((bits & 0x8000U) << 16));
  }

  static Halves narrow(Floats floats) {
    const auto bits = __builtin_bit_cast(Words, floats);
    const Words magnitude = bits & 0x7fffffffU;
    // Next to 0.5 a float's last place is 2^-24, a subnormal half's, so the addition does the rounding.
    const Words subnormal = __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude) + 0.5F) - 0x3f000000U;
    const Words normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    const Words nan = ((magnitude >> 13) & 0x3ffU) | 0x7e00U;
    Words result = magnitude < (113U << 23) ? subnormal : normal;
    result = magnitude >= (143U << 23) ? Words{} + 0x7c00U : result;
    result = magnitude > 0x7f800000U ? nan : result;
    return truncate(result | ((bits >> 16) & 0x8000U));
  }

#if defined(__x86_64__)
  static void store_non_temporal(std::byte* to, Words words) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), __builtin_bit_cast(__m128i, words));
  }
  static void fence() { _mm_sfence(); }
#else
  // Arm cores detect a run of whole-line stores and bypass the cache by themselves.
  static void store_non_temporal(std::byte* to, Words words) { __builtin_memcpy(to, &words, sizeof words); }
  static void fence() {}
#endif
};

}  // namespace

const Kernels kBaselineKernels = VectorKernels<Baseline>::named("baseline");

}  // namespace shoal::comm
