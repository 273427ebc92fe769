// NEON, with ARMv8.2's dot product of bytes. The i8mm set adds to this.
#pragma once

#include <arm_neon.h>

namespace outrider::OUTRIDER_ISA {
constexpr int kLanes = 4;
}

#include "simd/plain_choices.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kQ8Offset = 0;  // SDOT takes two signed operands
constexpr bool kShortSums = false, kLikeShortSums = false, kFused = true, kHasDot2 = false;

OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

OUTRIDER_INLINE Floats load(const F16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
OUTRIDER_INLINE Floats load(const Bf16* from) { return Floats(vshll_n_u16(read<uint16x4_t>(from), 16)); }
OUTRIDER_INLINE Floats load(const int8_t* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))))));
}
OUTRIDER_INLINE void store(F16* to, Floats x) { write(to, vcvt_f16_f32(x)); }

OUTRIDER_INLINE Words shuffle_bytes(Words x, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(indices)));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  return vdotq_s32(vdotq_s32(sums, int8x16_t(w0), int8x16_t(x0)), int8x16_t(w1), int8x16_t(x1));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return sums;
}

}  // namespace outrider::OUTRIDER_ISA
