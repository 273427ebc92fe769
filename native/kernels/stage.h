// Puts a row of activations in the form that a packed matrix multiplies: padded blocks, of floats or of bytes.
#pragma once

#include "kernels/panels.h"

namespace outrider::OUTRIDER_ISA {

struct FloatBlock {
  float values[kDepthBlock];
};

struct ByteBlock {
  int8_t values[kDepthBlock];
  float scale;
  int32_t correction;  // cancels the offset of the stored weights
};
static_assert(sizeof(ByteBlock) == kStagedBlockBytes);

template <class L>
using StagedBlock = std::conditional_t<L::kQuantised, ByteBlock, FloatBlock>;

// The value that is staged as the largest byte.
//
// A 16-bit dot product adds four terms of up to 255 * x. It cannot overflow if, in each such four, the positive x sum
// to at most 128 and so do the negative ones. That costs under a bit of precision, and halves the multiplications.
template <class L>
OUTRIDER_INLINE float full_scale(const Floats (&x)[kBlockVectors]) {
  Floats top{};
  if constexpr (kShortSums && L::kBits == 8) {
    // The four are two neighbours in one group, and the same two in the next.
    const auto sum_of_four = [&](int v, auto part) {
      Floats pairs = part(x[v]);
      if constexpr (kLanes == 4) pairs += part(x[v + 1]);
      else pairs += swap_lanes<4 % kLanes>(pairs);
      return pairs + swap_lanes<1>(pairs);
    };
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; v += kLanes == 4 ? 2 : 1) {
      const Floats net = sum_of_four(v, [](Floats value) { return value; });
      top = larger(top, sum_of_four(v, [](Floats value) { return magnitude(value); }) + magnitude(net));
    }
    return largest_lane(top) * (0.5f * 127 / 126);  // rounding adds up to 2
  } else {
    OUTRIDER_UNROLL
    for (const Floats& vector : x) top = larger(top, magnitude(vector));
    return largest_lane(top);
  }
}

template <class L>
OUTRIDER_INLINE void stage_block(Floats (&x)[kBlockVectors], StagedBlock<L>& out) {
  if constexpr (L::kQuantised) {
    rotate_block(x);  // this also spreads a NaN to every lane, and so to the scale
    const float top = full_scale<L>(x), inverse = top > 1e-30f ? 127 / top : 0;
    Floats sum{};
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats levels = nearest(x[v] * inverse);
      store(out.values + v * kLanes, levels);
      sum += levels;
    }
    out.scale = top * (1.f / 127 / kDepthBlock);
    out.correction = top < kInfinity ? -L::kOffset * static_cast<int32_t>(sum_lanes(sum)) : 0;
  } else {
    std::memcpy(out.values, x, sizeof x);
  }
}

template <class L>
void stage_row(const float* row, const StagedMatrix& matrix, StagedBlock<L>* out) {
  const float* scales = matrix.input_scales;
  const auto scaled = [&](int i, auto lanes) {
    return scales ? lanes.load(row + i) * lanes.load(scales + i) : lanes.load(row + i);
  };
  int first = 0;
  for (; first + kDepthBlock <= matrix.depth; first += kDepthBlock) {
    Floats x[kBlockVectors];
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) x[v] = scaled(first + v * kLanes, Whole{});
    stage_block<L>(x, *out++);
  }
  if (first == matrix.depth) return;
  Floats x[kBlockVectors] = {};
  for_vectors(matrix.depth - first, [&](int i, auto lanes) { x[i / kLanes] = scaled(first + i, lanes); });
  stage_block<L>(x, *out);
}

}  // namespace outrider::OUTRIDER_ISA
