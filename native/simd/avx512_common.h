// What the two AVX-512 sets share: all but the dot product of bytes.
#pragma once

#ifdef OUTRIDER_EMULATE_AVX512
#include "simd/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

namespace outrider::OUTRIDER_ISA {
constexpr int kLanes = 16;
}

#include "simd/types.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kQ8Offset = 128;
constexpr bool kHasDot2 = true;

// The unmasked conversions start from an undefined register, which GCC 12 warns about. The code is the same.
constexpr uint16_t kAllLanes = 0xffff;

OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

OUTRIDER_INLINE Floats load(const F16* from) { return _mm512_maskz_cvtph_ps(kAllLanes, read<__m256i>(from)); }
OUTRIDER_INLINE Floats load(const Bf16* from) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, read<__m256i>(from))) << 16);
}
OUTRIDER_INLINE Floats load(const int8_t* from) {
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(kAllLanes, read<__m128i>(from))), Floats);
}
OUTRIDER_INLINE void store(F16* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

OUTRIDER_INLINE Words shuffle_bytes(Words x, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(x), __m512i(indices)));
}

OUTRIDER_INLINE Words select_bytes(Words x, Words bits, Words set, Words clear) {
  return Words(_mm512_mask_blend_epi8(_mm512_test_epi8_mask(__m512i(x), __m512i(bits)), __m512i(clear), __m512i(set)));
}

// A permutation reaches 64 entries, and each further bit chooses between two halves.
template <int kEntries>
OUTRIDER_INLINE Words permute(const uint16_t* table, Words indices) {
  if constexpr (kEntries == 64) {
    return Words(_mm512_permutex2var_epi16(read<__m512i>(table), __m512i(indices), read<__m512i>(table + 32)));
  } else {
    constexpr uint16_t kHalf = kEntries / 2;
    const Words low = permute<kHalf>(table, indices), high = permute<kHalf>(table + kHalf, indices);
    const auto is_high = _mm512_test_epi16_mask(__m512i(indices), __m512i(Shorts{} + kHalf));
    return Words(_mm512_mask_blend_epi16(is_high, __m512i(low), __m512i(high)));
  }
}

template <int kEntries>
OUTRIDER_INLINE WordsPair look_up(const uint32_t* grid, const uint16_t* indices) {
  const Words x = permute<kEntries>(reinterpret_cast<const uint16_t*>(grid + kEntries), read<Words>(indices));
  return {(x & 0x0f0f) | (x << 12 & 0x0f0f0000), (x >> 16 & 0x0f0f) | (x >> 4 & 0x0f0f0000)};
}

}  // namespace outrider::OUTRIDER_ISA
