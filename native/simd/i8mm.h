// NEON with i8mm's products of small matrices. It has the bits and the packed bytes of NEON.
#pragma once

#include "simd/neon.h"

#define OUTRIDER_DOT_2X2  // so several rows go through kernels/matmul_pairs.h

namespace outrider::i8mm {

// Each operand is two runs of 8 signed bytes. This adds the dot products a0 b0, a0 b1, a1 b0 and a1 b1.
OUTRIDER_INLINE Ints dot_2x2(Ints sums, Words a, Words b) { return vmmlaq_s32(sums, int8x16_t(a), int8x16_t(b)); }

// a0 b0 a1 b1, and a2 b2 a3 b3.
OUTRIDER_INLINE WordsPair zip_words(Words a, Words b) { return {vzip1q_u32(a, b), vzip2q_u32(a, b)}; }

// a0 a2 b0 b2, and a1 a3 b1 b3.
OUTRIDER_INLINE WordsPair unzip_words(Words a, Words b) { return {vuzp1q_u32(a, b), vuzp2q_u32(a, b)}; }

// a0 a1 b0 b1 for half 0, and a2 a3 b2 b3 for half 1.
OUTRIDER_INLINE Floats join_halves(Floats a, Floats b, int half) {
  return Floats(half ? vzip2q_u64(uint64x2_t(a), uint64x2_t(b)) : vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}

}  // namespace outrider::i8mm
