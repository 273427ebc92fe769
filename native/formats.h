// The table of storage formats, and the sizes that follow from it.
//
// The kernels' dispatch and Python's `Format` are both made from the table. Sizes hold for every kernel set; the order
// of the bytes is each set's own.
#pragma once

#include <cstdint>
#include <iterator>
#include <stdexcept>
#include <string_view>

#include "step.h"

namespace outrider {

constexpr int kBlockInputs = 32;    // a block is this many consecutive weights of one output
constexpr int kSuperBlocks = 8;     // blocks in a K-quant's superblock
constexpr int kColumnGroup = 32;    // a matrix's outputs are padded to this, the widest panel
constexpr int kMaxHeadDim = 512;    // bounds the kernels' stack arrays
constexpr int kMaxSharedDim = 128;  // of a latent cache's key, beyond the latent
constexpr int kMaxExperts = 4096;
constexpr int kMaxConvTaps = 16;
constexpr int kMaxChosenGroups = 4096;  // of keys, for one query
constexpr int kItemPackedWords = 3;     // an encoder's attention packs K and V in at most so many for each value of K
constexpr int kSpanTokens = 256;        // attention reduces over keys in spans of this many positions

// What a weight's bits stand for. Coded weights keep a file's bits, which kernels/decoders.h turns into integers.
enum class Values { kFloat, kBfloat, kInteger, kCoded };

// What turns a block's integers into weights: a scale for all of it or for each half, and perhaps a minimum too.
enum class Scales { kNone, kPerBlock, kPerHalf, kWithMinimum, kPerHalfWithMinimum };

// How a panel holds weights. `have_same_kernels` says which formats share their matmul.
struct Encoding {
  Values values;
  int bits;  // for a coded weight, those of its integer
  Scales scales;

  constexpr bool operator==(const Encoding& other) const {
    return values == other.values && bits == other.bits && scales == other.scales;
  }
};

// One block of a type in a GGUF file.
struct GgmlBlock {
  int weights, bytes;
  int words_at = 0;      // if coded: where its 32-bit words begin. The odd bytes lie before or after them
  int grid_entries = 0;  // if it holds indices into a grid of weights
};

struct FormatRow {
  const char* name;
  Encoding encoding;
  // If given, the format holds the values of ggml's type of this name, which kernels/repack.h moves. If not, it is
  // packed from floats by kernels/pack.h.
  GgmlBlock ggml{};
};

// No position in this table is stored anywhere, so a row may go in any place.
inline constexpr FormatRow kFormats[] = {
    {"F32", {Values::kFloat, 32, Scales::kNone}},
    {"F16", {Values::kFloat, 16, Scales::kNone}},
    {"BF16", {Values::kBfloat, 16, Scales::kNone}},
    {"Q8", {Values::kInteger, 8, Scales::kPerBlock}},
    {"Q6", {Values::kInteger, 6, Scales::kPerBlock}},
    {"Q4", {Values::kInteger, 4, Scales::kPerBlock}},
    {"Q8_0", {Values::kInteger, 8, Scales::kPerBlock}, {32, 34}},
    {"Q5_0", {Values::kInteger, 5, Scales::kPerBlock}, {32, 22}},
    {"Q4_0", {Values::kInteger, 4, Scales::kPerBlock}, {32, 18}},
    {"Q6_K", {Values::kInteger, 6, Scales::kPerHalf}, {256, 210}},
    {"Q5_K", {Values::kInteger, 5, Scales::kWithMinimum}, {256, 176}},
    {"Q4_K", {Values::kInteger, 4, Scales::kWithMinimum}, {256, 144}},
    {"Q5_1", {Values::kCoded, 5, Scales::kWithMinimum}, {32, 24}},
    {"Q4_1", {Values::kCoded, 4, Scales::kWithMinimum}, {32, 20}},
    {"Q3_K", {Values::kCoded, 3, Scales::kPerHalf}, {256, 110}},
    {"Q2_K", {Values::kCoded, 2, Scales::kPerHalfWithMinimum}, {256, 84}},
    {"MXFP4", {Values::kCoded, 5, Scales::kPerBlock}, {32, 17, 1}},
    {"NVFP4", {Values::kCoded, 5, Scales::kPerHalf}, {64, 36}},
    {"IQ4_NL", {Values::kCoded, 8, Scales::kPerBlock}, {32, 18, 2}},
    {"IQ4_XS", {Values::kCoded, 8, Scales::kPerBlock}, {256, 136}},
    {"IQ3_S", {Values::kCoded, 5, Scales::kPerBlock}, {256, 110, 2, 512}},
    {"IQ3_XXS", {Values::kCoded, 8, Scales::kPerBlock}, {256, 98, 2, 256}},
    {"IQ2_S", {Values::kCoded, 8, Scales::kPerHalf}, {256, 82, 2, 1024}},
    {"IQ2_XS", {Values::kCoded, 8, Scales::kPerHalf}, {256, 74, 2, 512}},
    {"IQ2_XXS", {Values::kCoded, 8, Scales::kPerBlock}, {256, 66, 2, 256}},
    {"IQ1_M", {Values::kCoded, 5, Scales::kPerHalf}, {256, 56, 0, 2048}},
    {"IQ1_S", {Values::kCoded, 5, Scales::kPerBlock}, {256, 50, 2, 2048}},
};
constexpr int kNumFormats = std::size(kFormats);

// The index of a row of kFormats.
enum class Format : int {};

constexpr const FormatRow& row_of(Format format) { return kFormats[static_cast<int>(format)]; }

constexpr Format format_named(std::string_view name) {
  for (int index = 0; index < kNumFormats; ++index)
    if (name == kFormats[index].name) return Format{index};
  throw std::invalid_argument("no such format");
}

// The formats that KV and recurrent state may have too.
constexpr Format kF32 = format_named("F32"), kF16 = format_named("F16"), kBf16 = format_named("BF16"),
                 kQ8 = format_named("Q8");

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int element_bits(Format format) { return row_of(format).encoding.bits; }
constexpr Scales scales_of(Format format) { return row_of(format).encoding.scales; }
constexpr bool is_quantised(Format format) { return scales_of(format) != Scales::kNone; }
constexpr bool is_ggml(Format format) { return row_of(format).ggml.bytes != 0; }
constexpr bool is_coded(Format format) { return row_of(format).encoding.values == Values::kCoded; }

// Whether inputs are kept small enough for 16-bit sums of four products, in universal arithmetic and in a set that has
// such sums. Unrotated inputs would lose too much by that, but a coded format's own errors are far larger.
constexpr bool takes_headroom(Format format) {
  return row_of(format).encoding.bits == 8 && (!is_ggml(format) || is_coded(format));
}

constexpr bool has_minima(Format format) {
  return scales_of(format) == Scales::kWithMinimum || scales_of(format) == Scales::kPerHalfWithMinimum;
}

// The runs of a block's inputs that each have their own scale.
constexpr int block_parts(Format format) {
  return scales_of(format) == Scales::kPerHalf || scales_of(format) == Scales::kPerHalfWithMinimum ? 2 : 1;
}

// Whether a block of integers has two bytes in place of an f16 scale, and its superblock has their factors.
constexpr bool has_superblocks(Format format) { return block_parts(format) == 2 || has_minima(format); }

// One packed block of floats or integers, with its scales.
constexpr int weight_block_bytes(Format format) {
  return kBlockInputs * element_bits(format) / 8 + (is_quantised(format) ? 2 : 0);
}

// One output's f16 factors for a superblock: of its scales, and of its minima.
constexpr int factor_bytes(Format format) { return has_minima(format) ? 4 : has_superblocks(format) ? 2 : 0; }

// One output's weights.
constexpr int64_t output_bytes(Format format, int64_t in_features) {
  if (is_coded(format)) return in_features / row_of(format).ggml.weights * row_of(format).ggml.bytes;
  const int64_t blocks = ceil_div(in_features, kBlockInputs);
  return blocks * weight_block_bytes(format) + blocks / kSuperBlocks * factor_bytes(format);
}

constexpr int64_t matrix_bytes(Format format, int64_t out_features, int64_t in_features) {
  return ceil_div(out_features, kColumnGroup) * kColumnGroup * output_bytes(format, in_features);
}

// One block of activations: floats, or bytes with a scale and a correction for each part.
constexpr int staged_block_bytes(Format format) {
  return is_quantised(format) ? kBlockInputs + 4 + 4 * block_parts(format) : kBlockInputs * 4;
}

// One row of activations, as a matmul in this format stages it.
constexpr int64_t staged_row_bytes(Format format, int64_t in_features) {
  return ceil_div(in_features, kBlockInputs) * staged_block_bytes(format);
}

// One KV head's share of a block: K as [dim][token], V as [token][dim], and for q8 a scale per token for each.
constexpr int64_t kv_page_bytes(Format format, int64_t head_dim) {
  return 2 * kBlockTokens * (head_dim * element_bits(format) / 8 + (is_quantised(format) ? 4 : 0));
}

// An indexer's share of a block: a row per token, and for q8 a scale per token.
constexpr int64_t index_page_bytes(Format format, int64_t dim) { return kv_page_bytes(format, dim) / 2; }

// A latent cache's share of a block: a row per token, and for q8 two scales per token.
constexpr int64_t latent_page_bytes(Format format, int64_t row_dim) {
  return kBlockTokens * (row_dim * element_bits(format) / 8 + (is_quantised(format) ? 8 : 0));
}

}  // namespace outrider
