#if defined(__AVX512F__)

#include <immintrin.h>

#include "comm/kernels/vector_kernels.hpp"

namespace shoal::comm {
namespace {

// The masked intrinsics compile to the plain instructions, whose own intrinsics draw false warnings from GCC 12.
struct Avx512 {
  static constexpr std::size_t kBytes = 64;
  static constexpr __mmask16 kAll = 0xffff;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<std::uint32_t, kBytes>::Type;
  using Halves = VectorOf<std::uint16_t, kBytes / 2>::Type;

  static Words extend(Halves halves) { return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(halves))); }
  static Halves truncate(Words words) { return Halves(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(words))); }
  static Floats widen(Halves halves) { return _mm512_maskz_cvtph_ps(kAll, __m256i(halves)); }
  static Halves narrow(Floats floats) { return Halves(_mm512_maskz_cvtps_ph(kAll, floats, _MM_FROUND_TO_NEAREST_INT)); }
  static void store_non_temporal(std::byte* to, Words words) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(words));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

const Kernels kAvx512Kernels = VectorKernels<Avx512>::named("avx512");

}  // namespace shoal::comm

#endif
