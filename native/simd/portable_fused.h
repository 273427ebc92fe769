// The portable set, for universal arithmetic. It fuses multiply-add even if the processor cannot.
#pragma once

#include "simd/portable_common.h"

namespace outrider::portable_fused {

constexpr int kQ8Offset = 0;
constexpr bool kShortSums = false, kLikeShortSums = false, kFused = true;

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}
#else
// A double holds the product exactly. Rounding the sum twice errs only if the first result lies halfway between two
// floats, so such a one is nudged toward the exact sum.
OUTRIDER_INLINE float sum_rounded_once(double product, double addend) {
  const double sum = product + addend;
  uint64_t bits = read<uint64_t>(&sum);
  if (__builtin_expect((bits & 0x1fffffff) != 0x10000000, true)) return static_cast<float>(sum);
  const double added = sum - product, error = (product - (sum - added)) + (addend - added);
  if (error != 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
  return static_cast<float>(read<double>(&bits));
}

__attribute__((noinline)) inline Floats multiply_add(Floats a, Floats b, Floats c) {
  const auto lane = [&](int i) OUTRIDER_LAMBDA { return sum_rounded_once(double{a[i]} * b[i], c[i]); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}
#endif

template <int kTerms>
__attribute__((noinline)) Ints dot8(Ints sums, Words w0, Words w1, Words x0, Words x1) {
  return sums + add_pairs(byte_products<true>(w0, x0)) + add_pairs(byte_products<true>(w1, x1));
}

template <int kTerms>
OUTRIDER_INLINE Ints dot_total(Ints sums) {
  return sums;
}

}  // namespace outrider::portable_fused
