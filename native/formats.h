// Storage formats and their sizes. The sizes hold for every kernel set; the order of the bytes is each set's own.
#pragma once

#include <cstdint>

#include "step.h"

namespace outrider {

// From kQ8_0 on, these hold the values of ggml's types of the same names.
enum class Format { kF32, kF16, kBf16, kQ8, kQ6, kQ4, kQ8_0, kQ5_0, kQ4_0, kQ6_K, kQ5_K, kQ4_K };

constexpr int kDepthBlock = 32;     // weights that share a scale
constexpr int kColumnGroup = 32;    // a matrix's outputs are padded to this, the widest panel
constexpr int kMaxHeadDim = 512;    // bounds the kernels' stack arrays
constexpr int kMaxSharedDim = 128;  // of a latent cache's key, beyond the latent
constexpr int kMaxExperts = 4096;
constexpr int kMaxConvTaps = 16;
constexpr int kSpanTokens = 256;  // attention reduces over keys in spans of this many positions
constexpr int kSuperBlocks = 8;   // depth blocks in a K-quant's superblock

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int element_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 6, 4, 8, 5, 4, 6, 5, 4};
  return kBits[static_cast<int>(format)];
}

constexpr bool is_quantised(Format format) { return element_bits(format) <= 8; }
constexpr bool is_ggml(Format format) { return format >= Format::kQ8_0; }
constexpr bool is_k_quant(Format format) { return format >= Format::kQ6_K; }
constexpr bool has_minima(Format format) { return format >= Format::kQ5_K; }

// One output's share of one depth block.
constexpr int weight_block_bytes(Format format) {
  return kDepthBlock * element_bits(format) / 8 + (is_quantised(format) ? 2 : 0);
}

// One output's f16 factors for a superblock: of its scales, and of its minima.
constexpr int factor_bytes(Format format) { return has_minima(format) ? 4 : is_k_quant(format) ? 2 : 0; }

constexpr int64_t matrix_bytes(Format format, int64_t outputs, int64_t depth) {
  const int64_t blocks = ceil_div(depth, kDepthBlock);
  return ceil_div(outputs, kColumnGroup) * kColumnGroup *
         (blocks * weight_block_bytes(format) + blocks / kSuperBlocks * factor_bytes(format));
}

// The weights and the bytes of one of ggml's own blocks.
constexpr int ggml_block_depth(Format format) { return kDepthBlock * (is_k_quant(format) ? kSuperBlocks : 1); }
constexpr int ggml_block_bytes(Format format) {
  if (!is_k_quant(format)) return weight_block_bytes(format);
  return kSuperBlocks * weight_block_bytes(format) + (has_minima(format) ? 0 : 2);
}

constexpr int staged_block_bytes(Format format) {
  return is_quantised(format) ? kDepthBlock + (format == Format::kQ6_K ? 12 : 8) : kDepthBlock * 4;
}

// One row of activations, as a matmul in this format stages it.
constexpr int64_t staged_row_bytes(Format format, int64_t depth) {
  return ceil_div(depth, kDepthBlock) * staged_block_bytes(format);
}

// One KV head's share of a block: K as [dim][token], V as [token][dim], and for q8 a scale per token for each.
constexpr int64_t kv_page_bytes(Format format, int64_t head_dim) {
  return 2 * kBlockTokens * (head_dim * element_bits(format) / 8 + (is_quantised(format) ? 4 : 0));
}

// A latent cache's share of a block: a row per token, and for q8 two scales per token.
constexpr int64_t latent_page_bytes(Format format, int64_t row_dim) {
  return kBlockTokens * (row_dim * element_bits(format) / 8 + (is_quantised(format) ? 8 : 0));
}

}  // namespace outrider
