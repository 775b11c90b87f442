#if defined(__AVX2__)

#include <immintrin.h>

#include "comm/kernels/vector_kernels.hpp"

namespace shoal::comm {
namespace {

struct Avx2 {
  static constexpr std::size_t kBytes = 32;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<std::uint32_t, kBytes>::Type;
  using Halves = VectorOf<std::uint16_t, kBytes / 2>::Type;

  static Words extend(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
  static Halves truncate(Words words) {
    return Halves(
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1)));
  }
  static Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
  static Halves narrow(Floats floats) { return Halves(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)); }
  static void store_non_temporal(std::byte* to, Words words) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(words));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

const Kernels kAvx2Kernels = VectorKernels<Avx2>::named("avx2");

}  // namespace shoal::comm

#endif
