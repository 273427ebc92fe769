// What the AVX2 and AVX-VNNI sets share: all but the dot products of integers.
#pragma once

#include <immintrin.h>

namespace outrider::OUTRIDER_ISA {
constexpr int kLanes = 8;
}

#include "simd/plain_choices.h"

namespace outrider::OUTRIDER_ISA {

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

}  // namespace outrider::OUTRIDER_ISA
