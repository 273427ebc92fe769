#pragma once

#include <immintrin.h>

namespace outrider::avx2 {
constexpr int kLanes = 8;
}

#include "simd/types.h"

namespace outrider::avx2 {

constexpr int kQ8Offset = 128;
constexpr bool kShortSums = true;

OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

OUTRIDER_INLINE Floats load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
OUTRIDER_INLINE Floats load(const Bf16* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}
OUTRIDER_INLINE Floats load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
OUTRIDER_INLINE void store(F16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

OUTRIDER_INLINE __m256i add_pairs(__m256i shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

template <bool kNibbles>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const __m256i shorts =
      _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(w0), __m256i(x0)), _mm256_maddubs_epi16(__m256i(w1), __m256i(x1)));
  sums = Ints(kNibbles ? _mm256_add_epi16(__m256i(sums), shorts) : _mm256_add_epi32(__m256i(sums), add_pairs(shorts)));
  asm("" : "+x"(sums));  // or the compiler regroups a block's additions, and runs out of registers
  return sums;
}

template <bool kNibbles>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return kNibbles ? Ints(add_pairs(__m256i(sums))) : sums;
}

}  // namespace outrider::avx2
