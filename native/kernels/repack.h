// Moves ggml's quantised blocks into panels, with every value kept.
#pragma once

#include <algorithm>

#include "dispatch.h"
#include "kernels/panels.h"

namespace outrider::OUTRIDER_ISA {

// One output's share of a depth block, as a panel holds it.
struct PlainBlock {
  uint8_t levels[kDepthBlock];
  uint8_t scales[2];   // an f16, or a K-quant's two bytes
  uint8_t factors[4];  // a K-quant's
};

// [f16 scale][32 signed bytes], or [f16 scale][for Q5_0, 32 top bits][16 bytes: the halves as low and high nibbles]
template <class L>
OUTRIDER_INLINE void read_simple_block(const uint8_t* from, PlainBlock& out) {
  std::memcpy(out.scales, from, 2);
  if constexpr (L::kBits == 8) {
    for (int i = 0; i < kDepthBlock; ++i) out.levels[i] = from[2 + i] + L::kOffset;
  } else {
    const uint8_t* nibbles = from + (L::kBits == 5 ? 6 : 2);
    for (int i = 0; i < 16; ++i) out.levels[i] = nibbles[i] & 15, out.levels[16 + i] = nibbles[i] >> 4;
    for (int i = 0; L::kBits == 5 && i < kDepthBlock; ++i) out.levels[i] |= (from[2 + i / 8] >> i % 8 & 1) << 4;
  }
}

// [2 f16 factors][12 bytes: 6-bit scales and minima][for Q5_K, 32 bytes: a top bit per block][32 bytes per two blocks]
template <class L>
OUTRIDER_INLINE void read_block_with_minimum(const uint8_t* from, int index, PlainBlock& out) {
  std::memcpy(out.factors, from, 4);
  const uint8_t *packed = from + 4, *top_bits = from + 16, *nibbles = from + (L::kBits == 5 ? 48 : 16) + index / 2 * 32;
  for (int row = 0; row < 2; ++row) {
    const uint8_t shared = packed[4 * row + index % 4];
    out.scales[row] = index < 4 ? shared & 63 : (packed[4 + index] >> 4 * row & 15) | shared >> 6 << 4;
  }
  for (int i = 0; i < kDepthBlock; ++i)
    out.levels[i] = (nibbles[i] >> index % 2 * 4 & 15) | (L::kBits == 5 ? (top_bits[i] >> index & 1) << 4 : 0);
}

// [64 bytes of nibbles per four blocks][32 bytes of top bits per four blocks][16 signed scales][f16 factor]
OUTRIDER_INLINE void read_q6_k_block(const uint8_t* from, int index, PlainBlock& out) {
  const int half = index / 4, quarter = index % 4;
  const uint8_t *nibbles = from + half * 64 + quarter % 2 * 32, *top_bits = from + 128 + half * 32;
  for (int i = 0; i < kDepthBlock; ++i)
    out.levels[i] = (nibbles[i] >> quarter / 2 * 4 & 15) | (top_bits[i] >> quarter * 2 & 3) << 4;
  std::memcpy(out.scales, from + 192 + 2 * index, 2);
  std::memcpy(out.factors, from + 208, 2);
}

// Repacks kLanes outputs, of which `count` exist.
template <class L>
void repack_vector(const BlockRows& rows, int first_row, int count, const Matrix& matrix, int output) {
  uint8_t* panel = L::panel(matrix, output / kPanelOutputs);
  const int vector = output % kPanelOutputs / kLanes, stored_bytes = ggml_block_bytes(matrix.format);
  for (int index = 0; index < matrix.depth / kDepthBlock; ++index) {
    uint8_t *block = panel + L::block_at(index), *scales = block + L::kScalesAt,
            *factors = panel + L::factors_at(index);
    Words groups[kGroups];
    for (int lane = 0, at = vector * kLanes; lane < kLanes; ++lane, ++at) {
      PlainBlock plain{};
      if (lane < count) {
        const uint8_t* from =
            rows[first_row + lane] + int64_t{stored_bytes} * (L::kSuper ? index / kSuperBlocks : index);
        if constexpr (L::kMinima) read_block_with_minimum<L>(from, index % kSuperBlocks, plain);
        else if constexpr (L::kSuper) read_q6_k_block(from, index % kSuperBlocks, plain);
        else read_simple_block<L>(from, plain);
      }
      for (int group = 0; group < kGroups; ++group) groups[group][lane] = read<uint32_t>(plain.levels + 4 * group);
      if constexpr (L::kSuper) scales[at] = plain.scales[0], scales[kPanelOutputs + at] = plain.scales[1];
      else std::memcpy(scales + 2 * at, plain.scales, 2);
      for (int row = 0; row < L::kFactorBytes / kPanelOutputs / 2; ++row)
        std::memcpy(factors + 2 * (row * kPanelOutputs + at), plain.factors + 2 * row, 2);
    }
    L::store_groups(block, vector, groups);
  }
}

inline void repack(const BlockRows& rows, int count, const Matrix& matrix, int first_output, Worker& worker) {
  with_layout(matrix.format, [&](auto layout) {
    using L = decltype(layout);
    if constexpr (L::kQuantised && (L::kSuper || L::kBits != 6)) {
      worker.share(ceil_div(count, kColumnGroup), [&](int task) {
        for (int row = task * kColumnGroup; row < (task + 1) * kColumnGroup; row += kLanes)
          repack_vector<L>(rows, row, count - row, matrix, first_output + row);
      });
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
