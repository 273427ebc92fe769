// The AVX-512 intrinsics that we use, emulated on an AVX2 processor, for tests only.
// SIMDe supplies the arithmetic. The conversions, and the products without VNNI, are done here as two halves.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sub.h>
#include <simde/x86/avx512/test.h>

#include <cstring>

namespace outrider::emulation {

template <class Whole, class Half>
inline Whole join(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
inline Half half(Whole whole, int index) {
  Half halves[2];
  std::memcpy(halves, &whole, sizeof whole);
  return halves[index];
}

inline __m512 widen_f16(__m256i x) {
  return join<__m512>(_mm256_cvtph_ps(half<__m128i>(x, 0)), _mm256_cvtph_ps(half<__m128i>(x, 1)));
}
inline __m512i widen_u16(__m256i x) {
  return join<__m512i>(_mm256_cvtepu16_epi32(half<__m128i>(x, 0)), _mm256_cvtepu16_epi32(half<__m128i>(x, 1)));
}
inline __m512i widen_i8(__m128i x) {
  return join<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)));
}
template <int kRounding>
inline __m256i narrow_f16(__m512 x) {
  return join<__m256i>(_mm256_cvtps_ph(half<__m256>(x, 0), kRounding), _mm256_cvtps_ph(half<__m256>(x, 1), kRounding));
}

template <class Function, class... Wholes>
inline __m512i by_halves(Function function, Wholes... x) {
  return join<__m512i>(function(half<__m256i>(x, 0)...), function(half<__m256i>(x, 1)...));
}

}  // namespace outrider::emulation

#define OUTRIDER_BY_HALVES(name, ...) \
  emulation::by_halves([](auto... halves) { return _mm256_##name(halves...); }, __VA_ARGS__)

#undef _mm512_mask_blend_epi8
#undef _mm512_mask_blend_epi16
#undef _mm512_maskz_cvtps_ph
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_permutex2var_epi16 simde_mm512_permutex2var_epi16
#define _mm512_test_epi8_mask simde_mm512_test_epi8_mask
#define _mm512_test_epi16_mask simde_mm512_test_epi16_mask
#define _mm512_mask_blend_epi8 simde_mm512_mask_blend_epi8
#define _mm512_mask_blend_epi16 simde_mm512_mask_blend_epi16
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_movepi8_mask simde_mm512_movepi8_mask
#define _mm512_mask_sub_epi8 simde_mm512_mask_sub_epi8
#define _mm512_abs_epi8(x) OUTRIDER_BY_HALVES(abs_epi8, x)
#define _mm512_add_epi16(a, b) OUTRIDER_BY_HALVES(add_epi16, a, b)
#define _mm512_madd_epi16(a, b) OUTRIDER_BY_HALVES(madd_epi16, a, b)
#define _mm512_dpwssd_epi32(sums, a, b) OUTRIDER_BY_HALVES(add_epi32, sums, _mm512_madd_epi16(a, b))
#define _mm512_maddubs_epi16(a, b) OUTRIDER_BY_HALVES(maddubs_epi16, a, b)
#define _mm512_maskz_cvtph_ps(mask, x) emulation::widen_f16(x)
#define _mm512_maskz_cvtepu16_epi32(mask, x) emulation::widen_u16(x)
#define _mm512_maskz_cvtepi8_epi32(mask, x) emulation::widen_i8(x)
#define _mm512_maskz_cvtps_ph(mask, x, rounding) emulation::narrow_f16<rounding>(x)
