// The part of a softmax that attention and routing share.
#pragma once

#include "simd/row_sum.h"

namespace outrider::OUTRIDER_ISA {

struct Exponentials {
  float top, sum;
};

// Turns each score into exp(score - top). `padded` is whole vectors, and the padding is minus infinity.
OUTRIDER_INLINE Exponentials exponentiate(float* scores, int padded, bool is_universal) {
  Floats tops = splat(-kInfinity);
  for (int i = 0; i < padded; i += kLanes) tops = larger(load(scores + i), tops);
  const float top = largest_lane(tops);
  RowSum sum(is_universal);
  const auto weigh = [&](int i, auto vectors) OUTRIDER_LAMBDA {
    Floats weights[vectors.value];
    OUTRIDER_UNROLL
    for (int v = 0; v < vectors.value; ++v) weights[v] = load(scores + i + v * kLanes) - top;
    exponentials(weights);
    OUTRIDER_UNROLL
    for (int v = 0; v < vectors.value; ++v) store(scores + i + v * kLanes, weights[v]), sum.add(weights[v]);
  };
  int i = 0;
  for (; i + 4 * kLanes <= padded; i += 4 * kLanes) weigh(i, Constant<4>{});
  for (; i < padded; i += kLanes) weigh(i, Constant<1>{});
  return {top, sum.total()};
}

}  // namespace outrider::OUTRIDER_ISA
