// AVX2, with FMA and F16C.
#pragma once

#include "simd/avx2_common.h"

namespace outrider::avx2 {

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
