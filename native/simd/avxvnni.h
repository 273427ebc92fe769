// AVX2 with VNNI's dot products, in their VEX encoding. It has the bits and the packed bytes of AVX2.
#pragma once

#include "simd/avx2_common.h"

#ifdef OUTRIDER_EMULATE_AVXVNNI  // for tests only. SIMDe has the same operations under AVX-512's names
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

namespace outrider::avxvnni {

constexpr bool kShortSums = false, kLikeShortSums = true, kFused = true;

OUTRIDER_INLINE Ints dot2(Ints sums, Words a, Words b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const __m256i half = _mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w0), __m256i(x0));
  return Ints(_mm256_dpbusd_avx_epi32(half, __m256i(w1), __m256i(x1)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return sums;
}

}  // namespace outrider::avxvnni
