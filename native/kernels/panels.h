// The layout of a packed matrix.
//
// Outputs are grouped in panels of two vectors, and a SIMD lane is an output: each output sums in one fixed order, with
// no horizontal add, whatever the rows or threads. A panel is a run of blocks, each kDepthBlock inputs deep.
//
// A float block is [input][output]. A quantised block is planes of [output] 32-bit words, then an f16 scale per output.
// Unpacked, a word holds the bytes of 4 consecutive inputs, and a block has 8 such groups. Quantised blocks and their
// activations are both rotated by a Hadamard matrix: the products stay the same, and no outlier dominates a scale.
#pragma once

#include "instructions.h"
#include "simd/vector.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kPanelVectors = 2, kPanelOutputs = kPanelVectors * kLanes;
constexpr int kGroups = kDepthBlock / 4;
constexpr int kBlockVectors = kDepthBlock / kLanes;

template <Format kFormat>
struct Layout {
  static constexpr bool kQuantised = is_quantised(kFormat);
  static constexpr int kBits = element_bits(kFormat);
  static constexpr int kBlockBytes = kPanelOutputs * weight_block_bytes(kFormat);
  static constexpr int kScalesAt = kPanelOutputs * kDepthBlock * kBits / 8;
  static constexpr int kOffset = kBits == 8 ? kQ8Offset : kQuantised ? 1 << (kBits - 1) : 0;  // makes levels unsigned
  using Element = std::conditional_t<kFormat == Format::kF32, float, Bf16>;

  static uint8_t* block(const Matrix& matrix, int64_t panel, int index = 0) {
    return matrix.data + (panel * ceil_div(matrix.depth, kDepthBlock) + index) * kBlockBytes;
  }

  static constexpr int plane_at(int plane, int vector) { return (plane * kPanelVectors + vector) * sizeof(Words); }

  // q4: a plane holds two groups as nibbles. q6: those planes, and two more with the top bits of four groups each.
  static OUTRIDER_INLINE Words load_group(const uint8_t* block, int group, int vector) {
    if constexpr (kBits == 8) return read<Words>(block + plane_at(group, vector));
    const Words low = read<Words>(block + plane_at(group / 2, vector)) >> group % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kBits == 4) return low;
    const Words high = read<Words>(block + plane_at(4 + group / 4, vector));
    const int shift = 4 - group % 4 * 2;
    return low | ((shift >= 0 ? high << shift : high >> -shift) & 0x30303030);
  }

  static void store_groups(uint8_t* block, int vector, const Words (&groups)[kGroups]) {
    Words planes[kBits] = {};
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kBits == 8) planes[group] = groups[group];
      else planes[group / 2] |= (groups[group] & 0x0f0f0f0f) << group % 2 * 4;
      if constexpr (kBits == 6) planes[4 + group / 4] |= (groups[group] >> 4 & 0x03030303) << group % 4 * 2;
    }
    for (int plane = 0; plane < kBits; ++plane) write(block + plane_at(plane, vector), planes[plane]);
  }

  static OUTRIDER_INLINE Floats load_scales(const uint8_t* block, int vector) {
    return load(reinterpret_cast<const F16*>(block + kScalesAt) + vector * kLanes);
  }
};

// body(Layout<format>{})
template <class Body>
void with_layout(Format format, Body&& body) {
  if (format == Format::kF32) return body(Layout<Format::kF32>{});
  if (format == Format::kBf16) return body(Layout<Format::kBf16>{});
  if (format == Format::kQ8) return body(Layout<Format::kQ8>{});
  if (format == Format::kQ6) return body(Layout<Format::kQ6>{});
  body(Layout<Format::kQ4>{});
}

// The Walsh-Hadamard transform along an array of vectors, lane by lane.
template <int kSize>
OUTRIDER_INLINE void rotate_across(Floats (&x)[kSize]) {
  OUTRIDER_UNROLL
  for (int distance = 1; distance < kSize; distance *= 2) {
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

// The same transform of one block of consecutive values. Applied twice, it multiplies by kDepthBlock.
OUTRIDER_INLINE void rotate_block(Floats (&x)[kBlockVectors]) {
  rotate_across(x);
  OUTRIDER_UNROLL
  for (Floats& vector : x) vector = rotate_lanes(vector);
}

}  // namespace outrider::OUTRIDER_ISA
