// AVX-512 without VNNI, as in Skylake servers.
#pragma once

#include "simd/avx512_common.h"

namespace outrider::avx512bw {

OUTRIDER_INLINE Ints dot2(Ints sums, Words a, Words b) {
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

OUTRIDER_INLINE Words add_shorts(Words a, Words b) { return Words(_mm512_add_epi16(__m512i(a), __m512i(b))); }
OUTRIDER_INLINE Ints add_pairs(Words shorts) { return Ints(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1))); }
OUTRIDER_INLINE Words byte_products(Words w, Words x) { return Words(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
OUTRIDER_INLINE Words byte_magnitudes(Words w) { return Words(_mm512_abs_epi8(__m512i(w))); }
OUTRIDER_INLINE Words times_signs(Words x, Words w) {
  return Words(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x)));
}

}  // namespace outrider::avx512bw

#include "simd/short_sums.h"
