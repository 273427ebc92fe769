// Staging, which puts a row of activations in the form that a matmul takes: padded blocks, of floats or of bytes.
#pragma once

#include <algorithm>

#include "kernels/panels.h"

namespace outrider::OUTRIDER_ISA {

struct FloatBlock {
  float values[kBlockInputs];
};

template <int kParts, bool kMinima>
struct ByteBlock {
  int8_t values[kBlockInputs];
  float scale;
  // Per part, what cancels the offset of the stored weights. Where they have minima, minus the sum of the inputs.
  // Where a whole part is summed in 16 bits, it is two such numbers: see `short_corrections`.
  std::conditional_t<kMinima, float, int32_t> corrections[kParts];
};

template <class L>
using StagedBlock = std::conditional_t<L::kQuantised, ByteBlock<L::kParts, L::kMinima>, FloatBlock>;
static_assert(sizeof(ByteBlock<1, false>) == staged_block_bytes(kQ8) &&
              sizeof(ByteBlock<2, true>) == staged_block_bytes(format_named("Q2_K")));

// Its largest lane decides the block's scale.
//
// A 16-bit dot product adds four terms of up to 255 * x. It cannot overflow if, in each such four, the positive x sum
// to at most 128 and so do the negative ones. That costs under a bit of precision, and halves the multiplications.
OUTRIDER_INLINE Floats extents(const Floats (&x)[kBlockVectors], bool with_headroom) {
  Floats top{};
  if (with_headroom) {
    // The four are two neighbours in one group, and the same two in the next.
    // Four vectors of inputs make one of such sums.
    const auto add = [](Floats a, Floats b) { return a + b; };
    const auto add_magnitudes = [](Floats a, Floats b) { return magnitude(a) + magnitude(b); };
    const auto sums_of_four = [&](int v, auto combine) OUTRIDER_LAMBDA {
      const auto across_groups = [&](int at) OUTRIDER_LAMBDA {
        if constexpr (kLanes == 4) return combine(x[at], x[at + 1]);
        else return fold_lanes<4 % kLanes>(x[at], x[at + 1], combine);
      };
      return fold_lanes<1>(across_groups(v), across_groups((v + 2) % kBlockVectors), add);
    };
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; v += 4)
      top = larger(top, sums_of_four(v, add_magnitudes) + magnitude(sums_of_four(v, add)));
  } else {
    OUTRIDER_UNROLL
    for (const Floats& vector : x) top = larger(top, magnitude(vector));
  }
  return top;
}

// Any block: out of order, or the last of a row, which is padded with zeros.
inline void gather_block(const float* row, const Matrix& matrix, int first, float (&out)[kBlockInputs]) {
  const int count = std::min(kBlockInputs, matrix.in_features - first);
  if (matrix.input_order)
    for (int i = 0; i < count; ++i) out[i] = row[matrix.input_order[first + i]];
  else std::copy_n(row + first, count, out);
  for (int i = 0; matrix.input_scales && i < count; ++i) out[i] *= matrix.input_scales[first + i];
  std::fill(out + count, out + kBlockInputs, 0.f);
}

OUTRIDER_INLINE void load_block(const float* row, const Matrix& matrix, int first, Floats (&x)[kBlockVectors]) {
  const float *values = row + first, *scales = matrix.input_scales;
  float gathered[kBlockInputs];
  if (matrix.input_order || first + kBlockInputs > matrix.in_features)
    gather_block(row, matrix, first, gathered), values = gathered, scales = {};
  OUTRIDER_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    x[v] = load(values + v * kLanes);
    if (scales) x[v] *= load(scales + first + v * kLanes);
  }
}

// A lane's two 16-bit sums take the first two inputs of each group, and the last two. Each starts from its own
// correction. To find both in one float, the last two count this many times.
constexpr float kSecondSum = 4096;

OUTRIDER_INLINE Ints short_corrections(Floats both, int offset) {
  const Floats second = nearest(both * (1 / kSecondSum));
  const auto correction = [&](Floats sum) { return Words(-offset * __builtin_convertvector(sum, Ints)); };
  return Ints((correction(both - second * kSecondSum) & 0xffff) | correction(second) << 16);
}

// Up to kLanes blocks. Their maxima and sums are found together, a lane for each: one by one, they are all latency.
template <int kParts, bool kMinima>
OUTRIDER_INLINE void quantise_blocks(const float* row, const Matrix& matrix, int first, int count,
                                     ByteBlock<kParts, kMinima>* out) {
  const bool rotated = !is_ggml(matrix.format);
  const bool with_headroom = (kLikeShortSums || matrix.is_universal) && takes_headroom(matrix.format);
  const bool has_two_sums = !kMinima && short_terms(matrix.format) == 16;
  const Floats counts = has_two_sums ? (lane_numbers() % 4 < 2 ? splat(1.f) : splat(kSecondSum)) : splat(1.f);
  Floats blocks[kLanes][kBlockVectors], tops[kLanes], sums[kParts][kLanes];
  // For the unused lanes. Zeros would become a slow memset.
  OUTRIDER_UNROLL
  for (int b = 0; b < kLanes; ++b) tops[b] = sums[0][b] = splat(1.f), sums[kParts - 1][b] = splat(1.f);
  for (int b = 0; b < count; ++b) {
    Floats x[kBlockVectors];
    load_block(row, matrix, first + b * kBlockInputs, x);
    if (rotated) rotate_block(x, matrix.is_universal);
    tops[b] = extents(x, with_headroom);
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) blocks[b][v] = x[v];
  }

  Floats top = reduce_each(tops, [](Floats a, Floats b) { return larger(a, b); });  // staged as the largest byte
  if (with_headroom) top *= 0.5f * 127 / 126;                                       // rounding adds up to 2
  const Floats inverse = top > 1e-30f ? 127.f / top : Floats{};
  for (int b = 0; b < count; ++b) {
    Floats parts[kParts] = {};
    uint32_t bits[kBlockInputs];
    OUTRIDER_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats shifted = blocks[b][v] * inverse[b] + kRounder;
      write(bits + v * kLanes, shifted);
      parts[v * kParts / kBlockVectors] += shifted - kRounder;
    }
    // A whole block narrows in far fewer shuffles than its vectors would alone.
    for (int i = 0; i < kBlockInputs; ++i) out[b].values[i] = static_cast<int8_t>(bits[i]);
    OUTRIDER_UNROLL
    for (int part = 0; part < kParts; ++part) sums[part][b] = parts[part] * counts;
  }

  Floats scale = top * (rotated ? 1.f / 127 / kBlockInputs : 1.f / 127);
  for (int part = 0; part < kParts; ++part) {
    Floats sum = reduce_each(sums[part], [](Floats a, Floats b) { return a + b; });
    scale = sum == sum ? scale : sum;  // an input that is not finite must show in the outputs
    sum = sum == sum ? sum : Floats{};
    const auto corrections = [&] {
      if constexpr (kMinima) return -sum * scale;
      else if (has_two_sums) return short_corrections(sum, level_offset(matrix.format));
      else return -loaded_offset(matrix.format) * __builtin_convertvector(sum, Ints);
    }();
    for (int b = 0; b < count; ++b) out[b].scale = scale[b], out[b].corrections[part] = corrections[b];
  }
}

template <int kParts, bool kMinima>
void stage_blocks(const float* row, const Matrix matrix, ByteBlock<kParts, kMinima>* out) {
  const int blocks = ceil_div(matrix.in_features, kBlockInputs);
  for (int b = 0; b < blocks; b += kLanes)
    quantise_blocks(row, matrix, b * kBlockInputs, std::min(kLanes, blocks - b), out + b);
}

inline void stage_blocks(const float* row, const Matrix matrix, FloatBlock* out) {
  for (int first = 0; first < matrix.in_features; first += kBlockInputs, ++out) {
    Floats x[kBlockVectors];
    load_block(row, matrix, first, x);
    std::memcpy(out->values, x, sizeof x);
  }
}

template <class L>
StagedBlock<L>* staged_row(const StagedMatrix& matrix, int64_t row) {
  return reinterpret_cast<StagedBlock<L>*>(matrix.staged + row * staged_row_bytes(matrix.format, matrix.in_features));
}

// Stages `row` as the matrix's staged row number `place`.
inline void stage_row(const StagedMatrix& matrix, const float* row, int64_t place) {
  with_layout(matrix.format,
              [&](auto layout) { stage_blocks(row, matrix, staged_row<decltype(layout)>(matrix, place)); });
}

}  // namespace outrider::OUTRIDER_ISA
