// The portable set, for native arithmetic.
#pragma once

#include "simd/portable_common.h"

namespace outrider::portable {

constexpr int kQ8Offset = 128;
constexpr bool kShortSums = true, kLikeShortSums = true, kFused = false;

OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <int kTerms>
OUTRIDER_INLINE Ints dot4(Ints sums, Words w, Words x) {
  static_assert(kTerms == 16);
  return Ints(Shorts(sums) + byte_products<false>(w, x));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const Shorts a = byte_products<kTerms == 2>(w0, x0), b = byte_products<kTerms == 2>(w1, x1);
  if constexpr (kTerms == 16) return Ints(Shorts(sums) + a + b);
  else return sums + (kTerms == 4 ? add_pairs(a + b) : add_pairs(a) + add_pairs(b));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return kTerms == 16 ? add_pairs(Shorts(sums)) : sums;
}

}  // namespace outrider::portable
