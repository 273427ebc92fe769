// The layout of a packed matrix.
//
// Outputs are grouped in panels of two vectors, and a SIMD lane is an output: each output sums in one fixed order, with
// no horizontal add, whatever the rows or threads. A panel is a run of blocks, each kBlockInputs inputs deep.
//
// A float block is [input][output]. A quantised block is planes of [output] 32-bit words, then an f16 scale per output.
// Unpacked, a word holds the bytes of 4 consecutive inputs, and a block has 8 such groups. In our own formats, blocks
// and their activations are both rotated by a Hadamard matrix: the products stay the same, and no outlier dominates a
// scale.
//
// ggml's formats are not rotated. In place of the f16, a K-quant's block has two rows of [output] bytes: a scale and a
// minimum, or in Q6_K a scale for each half. Every kSuperBlocks blocks are preceded by the f16 factors of those bytes.
//
// A coded format's panel is the file's blocks, transposed: planes of [output] words, then [output] odd bytes. Several
// rows take it in runs of `UnpackedBlock`, so a new coded format adds only a loop for a lone row.
#pragma once

#include <array>

#include "instructions.h"
#include "simd/row_sum.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kPanelVectors = 2, kPanelOutputs = kPanelVectors * kLanes;
constexpr int kGroups = kBlockInputs / 4;
constexpr int kBlockVectors = kBlockInputs / kLanes;

// Whether a format's bytes are stored signed, as unsigned ones would overflow a 16-bit sum.
constexpr bool stays_signed(Format format) {
  return kLikeShortSums && element_bits(format) == 8 && !takes_headroom(format);
}

// The products that a 16-bit sum may take, where 16 stands for a whole part of a block.
constexpr int short_terms(Format format) {
  if (!kShortSums || !is_quantised(format)) return 4;
  const int largest = 1 << (element_bits(format) - !has_minima(format));  // once its offset is cancelled
  if (largest * 127 * 16 / block_parts(format) <= INT16_MAX) return 16;
  return stays_signed(format) ? 2 : 4;
}

// What is added to a signed level to make it unsigned.
constexpr int level_offset(Format format) {
  if (!is_quantised(format) || has_minima(format) || stays_signed(format)) return 0;
  return element_bits(format) == 8 ? kQ8Offset : 1 << (element_bits(format) - 1);
}

// The same for a level once it is loaded. 32-bit sums have room for unsigned bytes, and VNNI takes no others.
constexpr int loaded_offset(Format format) { return stays_signed(format) && !kShortSums ? 128 : level_offset(format); }

inline uint8_t* panel_of(const Matrix& matrix, int64_t output) {
  return matrix.data + output / kPanelOutputs * kPanelOutputs * output_bytes(matrix.format, matrix.in_features);
}

// Where a format's bytes lie in a panel, and how to load and store them.
template <Format kFormat>
struct Layout {
  static constexpr bool kQuantised = is_quantised(kFormat), kMinima = has_minima(kFormat);
  static constexpr bool kSuper = has_superblocks(kFormat);
  static constexpr int kBits = element_bits(kFormat);
  static constexpr int kParts = block_parts(kFormat);
  static constexpr int kBodyBytes = kPanelOutputs * weight_block_bytes(kFormat);
  static constexpr int kFactorBytes = kPanelOutputs * factor_bytes(kFormat);
  static constexpr int kBlockBytes = kBodyBytes + kFactorBytes / kSuperBlocks;  // on average
  static constexpr int kScalesAt = kPanelOutputs * kBlockInputs * kBits / 8;
  static constexpr int kShortTerms = short_terms(kFormat);
  static constexpr int kOffset = level_offset(kFormat);
  static constexpr uint32_t kSignFlips = (loaded_offset(kFormat) - kOffset) * 0x01010101u;
  static constexpr bool kIsOffset = loaded_offset(kFormat) != 0, kIsUnpacked = false;
  using Element = std::conditional_t<row_of(kFormat).encoding.values == Values::kBfloat, Bf16,
                                     std::conditional_t<kBits == 16, F16, float>>;

  // Where in its panel a block lies, and its superblock's factors.
  static constexpr size_t block_at(size_t index) {
    return index * kBodyBytes + (index / kSuperBlocks + 1) * kFactorBytes;
  }
  static constexpr size_t factors_at(size_t index) { return index / kSuperBlocks * kSuperBlocks * kBlockBytes; }

  static constexpr int plane_at(int plane, int vector) { return (plane * kPanelVectors + vector) * sizeof(Words); }

  // Below 8 bits, each of four planes holds two groups as nibbles. Any further planes hold the groups' top bits.
  static constexpr int kTopBits = kBits - 4, kTopGroups = kBits == 5 ? 8 : 4;
  static constexpr uint32_t kTopMask = kBits == 5 ? 0x10101010 : 0x30303030;

  static OUTRIDER_INLINE Words load_group(const uint8_t* block, int group, int vector) {
    if constexpr (kBits == 8) return read<Words>(block + plane_at(group, vector)) ^ kSignFlips;
    const Words low = read<Words>(block + plane_at(group / 2, vector)) >> group % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kBits == 4) return low;
    const Words high = read<Words>(block + plane_at(4 + group / kTopGroups, vector));
    const int shift = 4 - group % kTopGroups * kTopBits;
    return low | ((shift >= 0 ? high << shift : high >> -shift) & kTopMask);
  }

  static void store_groups(uint8_t* block, int vector, const Words (&groups)[kGroups]) {
    Words planes[kBits] = {};
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kBits == 8) planes[group] = groups[group];
      else planes[group / 2] |= (groups[group] & 0x0f0f0f0f) << group % 2 * 4;
      if constexpr (kBits == 5 || kBits == 6)
        planes[4 + group / kTopGroups] |= (groups[group] & kTopMask) >> 4 << group % kTopGroups * kTopBits;
    }
    for (int plane = 0; plane < kBits; ++plane) write(block + plane_at(plane, vector), planes[plane]);
  }

  // A K-quant has a second row: the minima, or the scales of the second half.
  static OUTRIDER_INLINE Floats load_scales(const uint8_t* block, const uint8_t* factors, int vector, int row = 0) {
    const int output = vector * kLanes;
    if constexpr (!kSuper) return load(reinterpret_cast<const F16*>(block + kScalesAt) + output);
    return load(reinterpret_cast<const F16*>(factors) + (kMinima ? row : 0) * kPanelOutputs + output) *
           load(reinterpret_cast<const int8_t*>(block + kScalesAt) + row * kPanelOutputs + output);
  }

  static OUTRIDER_INLINE Floats load_minima(const uint8_t* block, const uint8_t* factors, int vector, int) {
    return load_scales(block, factors, vector, 1);
  }
};

// One block of a panel, with a byte for each level. A weight is (level - offset) * scale - minimum.
struct UnpackedBlock {
  Words levels[kGroups][kPanelVectors];
  Floats scales[2][kPanelVectors], minima[2][kPanelVectors];  // by part
};

// Reads a run of such blocks as a `Layout` reads a panel.
template <int kBlockParts, bool kHasMinima, int kTerms>
struct UnpackedLayout {
  static constexpr bool kQuantised = true, kMinima = kHasMinima, kIsOffset = !kMinima, kIsUnpacked = true;
  static constexpr int kParts = kBlockParts, kShortTerms = kTerms;

  static constexpr size_t block_at(size_t index) { return index * sizeof(UnpackedBlock); }
  static constexpr size_t factors_at(size_t) { return 0; }

  static OUTRIDER_INLINE Words load_group(const uint8_t* block, int group, int vector) {
    return reinterpret_cast<const UnpackedBlock*>(block)->levels[group][vector];
  }
  static OUTRIDER_INLINE Floats load_scales(const uint8_t* block, const uint8_t*, int vector, int part) {
    return reinterpret_cast<const UnpackedBlock*>(block)->scales[part][vector];
  }
  static OUTRIDER_INLINE Floats load_minima(const uint8_t* block, const uint8_t*, int vector, int part) {
    return reinterpret_cast<const UnpackedBlock*>(block)->minima[part][vector];
  }
};

// Formats that differ only by the rotation share their kernels, which keeps the build short.
constexpr bool have_same_kernels(Format a, Format b) {
  if (short_terms(a) != short_terms(b) || stays_signed(a) != stays_signed(b)) return false;
  return is_coded(a) && is_coded(b) ? scales_of(a) == scales_of(b) : row_of(a).encoding == row_of(b).encoding;
}

// For each format, the first in the table that has the same kernels.
inline constexpr auto kKernelFormats = [] {
  std::array<Format, kNumFormats> firsts{};
  for (int index = 0; index < kNumFormats; ++index) {
    int first = 0;
    while (!have_same_kernels(Format{first}, Format{index})) ++first;
    firsts[index] = Format{first};
  }
  return firsts;
}();

template <int kIndex>
using LayoutOfRow = std::conditional_t<
    is_coded(Format{kIndex}),
    UnpackedLayout<block_parts(Format{kIndex}), has_minima(Format{kIndex}), short_terms(Format{kIndex})>,
    Layout<kKernelFormats[kIndex]>>;

// body(Constant<index>{}), with the index of the format's row.
template <int kIndex = 0, class Body>
OUTRIDER_INLINE void with_row(Format format, Body&& body) {
  if (format == Format{kIndex}) return body(Constant<kIndex>{});
  if constexpr (kIndex + 1 < kNumFormats) with_row<kIndex + 1>(format, body);
}

// body(layout), with the Layout that the format's kernels use.
template <class Body>
void with_layout(Format format, Body&& body) {
  with_row(kKernelFormats[static_cast<int>(format)], [&](auto row) {
    constexpr int kIndex = decltype(row)::value;
    if constexpr (kKernelFormats[kIndex] == Format{kIndex}) body(LayoutOfRow<kIndex>{});
  });
}

// The Walsh-Hadamard transform along an array of vectors, lane by lane: its rounds at distances from kFirst to kEnd.
template <int kFirst, int kEnd, int kSize>
OUTRIDER_INLINE void rotate_across(Floats (&x)[kSize]) {
  OUTRIDER_UNROLL
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    OUTRIDER_UNROLL
    for (int pair = 0; pair < kSize / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const Floats a = x[i], b = x[i + distance];
      x[i] = a + b, x[i + distance] = a - b;
    }
  }
}

template <int kDistance = 1>
OUTRIDER_INLINE Floats rotate_lanes(Floats x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & kDistance) == 0 ? splat(1.f) : splat(-1.f);
    return rotate_lanes<kDistance * 2>(multiply_add(x, signs, swap_lanes<kDistance>(x)));
  }
}

// The same transform of one block of consecutive values. Applied twice, it multiplies by kBlockInputs.
// Rounds between vectors come first, but to universal arithmetic a vector is 16 values.
OUTRIDER_INLINE void rotate_block(Floats (&x)[kBlockVectors], bool is_universal) {
  if (!is_universal) rotate_across<1, kUniversalVectors>(x);
  rotate_across<kUniversalVectors, kBlockVectors>(x);
  OUTRIDER_UNROLL
  for (Floats& vector : x) vector = rotate_lanes(vector);
  if (is_universal) rotate_across<1, kUniversalVectors>(x);
}

}  // namespace outrider::OUTRIDER_ISA
