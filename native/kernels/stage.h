// Puts a row of activations in the form that a packed matrix multiplies: padded blocks, of floats or of bytes.
#pragma once

#include <algorithm>

#include "kernels/panels.h"

namespace outrider::OUTRIDER_ISA {

struct FloatBlock {
  float values[kDepthBlock];
};

template <class L>
struct ByteBlock {
  int8_t values[kDepthBlock];
  float scale;
  // Per part, what cancels the offset of the stored weights. Where they have minima, minus the sum of the inputs.
  std::conditional_t<L::kMinima, float, int32_t> corrections[L::kParts];
};

template <class L>
using StagedBlock = std::conditional_t<L::kQuantised, ByteBlock<L>, FloatBlock>;

// The value that is staged as the largest byte.
//
// A 16-bit dot product adds four terms of up to 255 * x. It cannot overflow if, in each such four, the positive x sum
// to at most 128 and so do the negative ones. That costs under a bit of precision, and halves the multiplications.
template <class L>
OUTRIDER_INLINE float full_scale(const Floats (&x)[kBlockVectors]) {
  Floats top{};
  if constexpr (kShortSums && L::kBits == 8 && L::kShortTerms == 4) {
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
OUTRIDER_INLINE void stage_block(Floats (&x)[kBlockVectors], bool rotated, StagedBlock<L>& out) {
  static_assert(sizeof out == L::kStagedBytes);
  if constexpr (L::kQuantised) {
    if (rotated) rotate_block(x);
    const float top = full_scale<L>(x), inverse = top > 1e-30f ? 127 / top : 0;
    Floats sums[L::kParts] = {};
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats levels = nearest(x[v] * inverse);
      store(out.values + v * kLanes, levels);
      sums[v * L::kParts / kBlockVectors] += levels;
    }
    out.scale = top * (rotated ? 1.f / 127 / kDepthBlock : 1.f / 127);
    OUTRIDER_UNROLL
    for (int part = 0; part < L::kParts; ++part) {
      float sum = sum_lanes(sums[part]);
      if (sum != sum) out.scale = sum, sum = 0;  // an input that is not finite must show in the outputs
      if constexpr (L::kMinima) out.corrections[part] = -sum * out.scale;
      else out.corrections[part] = -L::kOffset * static_cast<int32_t>(sum);
    }
  } else {
    std::memcpy(out.values, x, sizeof x);
  }
}

// Any block: out of order, or the last of a row, which is padded with zeros.
inline void gather_block(const float* row, const Matrix& matrix, int first, float (&out)[kDepthBlock]) {
  const int count = std::min(kDepthBlock, matrix.depth - first);
  if (matrix.input_order)
    for (int i = 0; i < count; ++i) out[i] = row[matrix.input_order[first + i]];
  else std::copy_n(row + first, count, out);
  for (int i = 0; matrix.input_scales && i < count; ++i) out[i] *= matrix.input_scales[first + i];
  std::fill(out + count, out + kDepthBlock, 0.f);
}

template <class L>
void stage_row(const float* row, const StagedMatrix& matrix, StagedBlock<L>* out) {
  const bool rotated = !is_ggml(matrix.format);
  const int plain_depth = matrix.input_order ? 0 : matrix.depth;
  for (int first = 0, depth = matrix.depth; first < depth; first += kDepthBlock) {
    const float *values = row + first, *scales = matrix.input_scales;
    float gathered[kDepthBlock];
    if (first + kDepthBlock > plain_depth) gather_block(row, matrix, first, gathered), values = gathered, scales = {};
    Floats x[kBlockVectors];
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      x[v] = load(values + v * kLanes);
      if (scales) x[v] *= load(scales + first + v * kLanes);
    }
    stage_block<L>(x, rotated, *out++);
  }
}

}  // namespace outrider::OUTRIDER_ISA
