// The dot product of bytes on x86 without VNNI, where neighbouring products are first added in 16 bits.
#pragma once

namespace outrider::OUTRIDER_ISA {

constexpr bool kShortSums = true, kLikeShortSums = true, kFused = true;

// The instruction takes unsigned weights, so a signed one gives its sign to x, which is never -128.
template <bool kSigned>
OUTRIDER_INLINE Words products(Words w, Words x) {
  if constexpr (!kSigned) return byte_products(w, x);
  return byte_products(byte_magnitudes(w), times_signs(x, w));
}

OUTRIDER_INLINE Ints in_order(Ints sums) {
#ifndef OUTRIDER_EMULATE_AVX512
  asm("" : "+v"(sums));  // or the compiler regroups a block's additions, and runs out of registers
#endif
  return sums;
}

template <int kTerms>
OUTRIDER_INLINE Ints dot4(Ints sums, Words w, Words x) {
  static_assert(kTerms == 16);
  return in_order(Ints(add_shorts(Words(sums), byte_products(w, x))));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  const Words a = products<kTerms == 2>(w0, x0), b = products<kTerms == 2>(w1, x1);
  if constexpr (kTerms == 16) sums = Ints(add_shorts(Words(sums), add_shorts(a, b)));
  else if constexpr (kTerms == 4) sums += add_pairs(add_shorts(a, b));
  else sums += add_pairs(a) + add_pairs(b);
  return in_order(sums);
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return kTerms == 16 ? add_pairs(Words(sums)) : sums;
}

}  // namespace outrider::OUTRIDER_ISA
