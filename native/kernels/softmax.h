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
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - top);
    store(scores + i, weights);
    sum.add(weights);
  }
  return {top, sum.total()};
}

}  // namespace outrider::OUTRIDER_ISA
