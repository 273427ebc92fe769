// AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace outrider::avx2 {
constexpr int kLanes = 8;
}

#include "simd/plain_choices.h"

namespace outrider::avx2 {

constexpr int kQ8Offset = 128;
constexpr bool kHasDot2 = true;

OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

OUTRIDER_INLINE Floats load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
OUTRIDER_INLINE Floats load(const Bf16* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}
OUTRIDER_INLINE Floats load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
OUTRIDER_INLINE void store(F16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

OUTRIDER_INLINE Words shuffle_bytes(Words x, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(x), __m256i(indices)));
}

OUTRIDER_INLINE Ints dot2(Ints sums, Words a, Words b) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // or the compiler makes a tile's products first, and runs out of registers
  return sums;
}

OUTRIDER_INLINE Words add_shorts(Words a, Words b) { return Words(_mm256_add_epi16(__m256i(a), __m256i(b))); }
OUTRIDER_INLINE Ints add_pairs(Words shorts) { return Ints(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1))); }
OUTRIDER_INLINE Words byte_products(Words w, Words x) { return Words(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }
OUTRIDER_INLINE Words byte_magnitudes(Words w) { return Words(_mm256_abs_epi8(__m256i(w))); }
OUTRIDER_INLINE Words times_signs(Words x, Words w) { return Words(_mm256_sign_epi8(__m256i(x), __m256i(w))); }

}  // namespace outrider::avx2

#include "simd/short_sums.h"
