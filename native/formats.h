// Storage formats and their sizes. The sizes hold for every kernel set; the order of the bytes is each set's own.
#pragma once

#include <cstdint>

#include "step.h"

namespace outrider {

enum class Format { kF32, kF16, kBf16, kQ8, kQ6, kQ4 };

constexpr int kDepthBlock = 32;   // weights that share a scale
constexpr int kColumnGroup = 32;  // a matrix's outputs are padded to this, the widest panel
constexpr int kMaxHeadDim = 512;  // bounds the kernels' stack arrays
constexpr int kMaxConvTaps = 16;
constexpr int kSpanTokens = 256;  // attention reduces over keys in spans of this many positions
constexpr int kStagedBlockBytes = 40;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int element_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 6, 4};
  return kBits[static_cast<int>(format)];
}

constexpr bool is_quantised(Format format) { return element_bits(format) <= 8; }

// One output's share of one depth block.
constexpr int weight_block_bytes(Format format) {
  return kDepthBlock * element_bits(format) / 8 + (is_quantised(format) ? 2 : 0);
}

constexpr int64_t matrix_bytes(Format format, int64_t outputs, int64_t depth) {
  return ceil_div(outputs, kColumnGroup) * kColumnGroup * ceil_div(depth, kDepthBlock) * weight_block_bytes(format);
}

// One row of activations, as a matmul in this format stages it.
constexpr int64_t staged_row_bytes(Format format, int64_t depth) {
  return ceil_div(depth, kDepthBlock) * (is_quantised(format) ? kStagedBlockBytes : kDepthBlock * 4);
}

// One KV head's share of a block: K as [dim][token], V as [token][dim], and for q8 a scale per token for each.
constexpr int64_t kv_page_bytes(Format format, int64_t head_dim) {
  return 2 * kBlockTokens * (head_dim * element_bits(format) / 8 + (is_quantised(format) ? 4 : 0));
}

}  // namespace outrider
