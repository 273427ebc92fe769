// The matmul's inner loop: a few rows of staged activations times one panel.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/stage.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kTileRows = kLanes == 16 ? 6 : 4;  // their sums and totals fill the registers
constexpr int kTaskOutputs = 64;

// A panel's columns of a task's sums, from some row on.
struct PanelSums {
  Floats* first;

  Floats* operator[](int row) const { return first + row * (kTaskOutputs / kLanes); }
};

template <int kTerms>
Ints dot4(Ints sums, Words w, Words x);  // defined by the sets that need it

template <class L, int kRows>
OUTRIDER_INLINE void multiply_block(const uint8_t* block, const uint8_t*, const FloatBlock* x, int64_t x_stride,
                                    Floats (&totals)[kRows][kPanelVectors]) {
  const auto* w = reinterpret_cast<const typename L::Element*>(block);
  Floats sums[kRows][kPanelVectors] = {};
  _Pragma("GCC unroll 4") for (int i = 0; i < kBlockInputs; ++i) {
    const Floats w0 = load(w + i * kPanelOutputs), w1 = load(w + i * kPanelOutputs + kLanes);
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(x[r * x_stride].values[i]);
      sums[r][0] = multiply_add(factor, w0, sums[r][0]);
      sums[r][1] = multiply_add(factor, w1, sums[r][1]);
    }
  }
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) totals[r][0] += sums[r][0], totals[r][1] += sums[r][1];
}

template <class L, int kRows>
OUTRIDER_INLINE void multiply_block(const uint8_t* block, const uint8_t* factors,
                                    const ByteBlock<L::kParts, L::kMinima>* x, int64_t x_stride,
                                    Floats (&totals)[kRows][kPanelVectors]) {
  constexpr int kTerms = L::kShortTerms;
  constexpr int kPartGroups = kGroups / L::kParts;
  constexpr int kAtOnce = kTerms == 16 && kRows > 2 ? 1 : 2;  // groups. One leaves registers for more rows
  OUTRIDER_UNROLL
  for (int part = 0; part < L::kParts; ++part) {
    Ints sums[kRows][kPanelVectors] = {};
    if constexpr (L::kIsOffset) {
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Ints{} + x[r * x_stride].corrections[part];
    }
    OUTRIDER_UNROLL
    for (int group = part * kPartGroups; group < (part + 1) * kPartGroups; group += kAtOnce) {
      Words w[kPanelVectors][kAtOnce];
      OUTRIDER_UNROLL
      for (int i = 0; i < kPanelVectors * kAtOnce; ++i)
        w[i / kAtOnce][i % kAtOnce] = L::load_group(block, group + i % kAtOnce, i / kAtOnce);
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto inputs = [&](int i) { return Words{} + read<uint32_t>(x[r * x_stride].values + 4 * (group + i)); };
        OUTRIDER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          if constexpr (kAtOnce == 1) sums[r][v] = dot4<kTerms>(sums[r][v], w[v][0], inputs(0));
          else sums[r][v] = dot8<kTerms>(sums[r][v], w[v][0], w[v][1], inputs(0), inputs(1));
        }
      }
    }
    const Floats scales[] = {L::load_scales(block, factors, 0, part), L::load_scales(block, factors, 1, part)};
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto& row = x[r * x_stride];
      OUTRIDER_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        totals[r][v] = multiply_add(to_floats(dot_total<kTerms>(sums[r][v])), scales[v] * row.scale, totals[r][v]);
    }
    if constexpr (L::kMinima) {
      const Floats minima[] = {L::load_minima(block, factors, 0, part), L::load_minima(block, factors, 1, part)};
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats sum = splat(x[r * x_stride].corrections[part]);
        OUTRIDER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) totals[r][v] = multiply_add(minima[v], sum, totals[r][v]);
      }
    }
  }
}

// out[row] = x[row] panel, for kRows rows. A run of unpacked blocks adds to `out` instead.
template <class L, int kRows>
__attribute__((noinline)) void multiply_tile(const uint8_t* panel, int blocks, const StagedBlock<L>* x, int x_stride,
                                             Lookahead ahead, PanelSums out) {
  Floats totals[kRows][kPanelVectors] = {};
  if constexpr (L::kIsUnpacked) {
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) totals[r][0] = out[r][0], totals[r][1] = out[r][1];
  }
  for (int b = 0; b < blocks; ++b) {
    kRows > 2 ? ahead.step_roughly() : ahead.step();
    multiply_block<L, kRows>(panel + L::block_at(b), panel + L::factors_at(b), x + b, x_stride, totals);
  }
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) out[r][0] = totals[r][0], out[r][1] = totals[r][1];
}

}  // namespace outrider::OUTRIDER_ISA
