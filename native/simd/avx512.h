// AVX-512 with VNNI.
#pragma once

#include "simd/avx512_common.h"

namespace outrider::avx512 {

constexpr bool kShortSums = false, kLikeShortSums = false, kFused = true;

OUTRIDER_INLINE Ints dot2(Ints sums, Words a, Words b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const __m512i half = _mm512_dpbusd_epi32(__m512i(sums), __m512i(w0), __m512i(x0));
  return Ints(_mm512_dpbusd_epi32(half, __m512i(w1), __m512i(x1)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return sums;
}

}  // namespace outrider::avx512
