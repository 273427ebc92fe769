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

// The instruction takes unsigned weights, so a signed one gives its sign to x, which is never -128.
template <bool kSigned>
OUTRIDER_INLINE __m256i byte_products(Words w, Words x) {
  if constexpr (!kSigned) return _mm256_maddubs_epi16(__m256i(w), __m256i(x));
  return _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const __m256i a = byte_products<kTerms == 2>(w0, x0), b = byte_products<kTerms == 2>(w1, x1);
  if constexpr (kTerms == 16) sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_add_epi16(a, b)));
  else if constexpr (kTerms == 4) sums += Ints(add_pairs(_mm256_add_epi16(a, b)));
  else sums += Ints(add_pairs(a)) + Ints(add_pairs(b));
  asm("" : "+x"(sums));  // or the compiler regroups a block's additions, and runs out of registers
  return sums;
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return kTerms == 16 ? Ints(add_pairs(__m256i(sums))) : sums;
}

}  // namespace outrider::avx2
