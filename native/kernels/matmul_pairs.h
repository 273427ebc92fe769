// The quantised matmul of several rows, for an instruction that multiplies two rows by two outputs.
//
// A vector is then a *square*: the first row's two outputs, and the second row's. Integer sums are exact in any order,
// and each lane goes through the float operations of matmul_tile.h, so the bits are the same.
//
// Panels and staged rows keep their layout. What it takes to reorder them would eat the instruction's gain if each tile
// did it, so rows are paired once for all of a task's panels, and many tiles share the zipping of a panel.
#pragma once

#include "kernels/decoders.h"
#include "kernels/stage.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kTilePairs = 4;       // their totals take half the registers
constexpr int kPairedBlocks = 512;  // of all of a task's pairs at a time: 48 to 56 KB
constexpr int kZippedBlocks = 16;

// A block takes four steps, each of two groups. They are this one and the second after it: in a plane of nibbles, they
// have the same place, so whole planes can be zipped.
constexpr int kSteps = kGroups / 2;
constexpr int first_group(int step) { return step / 2 * 4 + step % 2; }

// One block of two rows. Each scale and correction stands twice, as in a square.
template <int kParts>
struct PairBlock {
  Words values[kSteps];
  Floats scale;
  Words corrections[kParts];
};

// Pairs of rows, over the same blocks.
template <int kParts>
struct Pairs {
  const PairBlock<kParts>* first;
  int count, stride;
};

OUTRIDER_INLINE Words each_twice(const void* upper, const void* lower) {
  const uint32_t a = read<uint32_t>(upper), b = read<uint32_t>(lower);
  return Words{a, a, b, b};
}

template <int kParts, bool kMinima>
void pair_rows(const ByteBlock<kParts, kMinima>* upper, const ByteBlock<kParts, kMinima>* lower, int blocks,
               PairBlock<kParts>* __restrict out) {
  for (const auto* end = out + blocks; out < end; ++out, ++upper, ++lower) {
    OUTRIDER_UNROLL
    for (int half = 0; half < 2; ++half) {
      const WordsPair steps =
          unzip_words(read<Words>(upper->values + 16 * half), read<Words>(lower->values + 16 * half));
      out->values[2 * half] = steps.low, out->values[2 * half + 1] = steps.high;
    }
    out->scale = Floats(each_twice(&upper->scale, &lower->scale));
    OUTRIDER_UNROLL
    for (int part = 0; part < kParts; ++part)
      out->corrections[part] = each_twice(upper->corrections + part, lower->corrections + part);
  }
}

// Unpacked blocks, in which the places of a step's two groups hold its two operands.
template <int kParts, bool kMinima>
struct ZippedLayout : UnpackedLayout<kParts, kMinima, 4> {};

// A step's levels for a vector's first two outputs, and for its last two.
template <class L>
OUTRIDER_INLINE WordsPair load_step(const uint8_t* block, int step, int vector) {
  const int group = first_group(step);
  if constexpr (!L::kIsUnpacked) {
    if constexpr (L::kBits == 4) {
      const auto plane = [&](int index) OUTRIDER_LAMBDA { return read<Words>(block + L::plane_at(index, vector)); };
      const auto nibbles = [&](Words x) OUTRIDER_LAMBDA { return Words(step % 2 ? Bytes(x) >> 4 : Bytes(x) & 15); };
      const WordsPair planes = zip_words(plane(group / 2), plane(group / 2 + 1));
      return {nibbles(planes.low), nibbles(planes.high)};
    }
  }
  const WordsPair groups{L::load_group(block, group, vector), L::load_group(block, group + 2, vector)};
  return std::is_same_v<L, ZippedLayout<L::kParts, L::kMinima>> ? groups : zip_words(groups.low, groups.high);
}

// `from` may be `out` itself. `ahead` steps for each vector of each block, as in a decoder.
template <class L>
void zip_run(const uint8_t* from, int count, Lookahead ahead, UnpackedBlock* out) {
  for (int index = 0; index < count; ++index) {
    const uint8_t *block = from + L::block_at(index), *factors = from + L::factors_at(index);
    OUTRIDER_ROLLED
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      ahead.step();
      WordsPair steps[kSteps];
      OUTRIDER_UNROLL
      for (int step = 0; step < kSteps; ++step) steps[step] = load_step<L>(block, step, vector);
      const BlockWriter to{out[index], vector};
      OUTRIDER_UNROLL
      for (int step = 0; step < kSteps; ++step)
        to.levels(first_group(step)) = steps[step].low, to.levels(first_group(step) + 2) = steps[step].high;
      if constexpr (!L::kIsUnpacked) {
        OUTRIDER_UNROLL
        for (int part = 0; part < L::kParts; ++part) to.scale(part) = L::load_scales(block, factors, vector, part);
        if constexpr (L::kMinima) to.minimum() = L::load_minima(block, factors, vector, 0);
      }
    }
  }
}

// One part of a block, for one vector of outputs, which is two squares for each pair.
template <class L, int kPairs>
OUTRIDER_INLINE void multiply_squares(const uint8_t* block, const uint8_t* factors, int vector, int part,
                                      const PairBlock<L::kParts>* x, int64_t x_stride, Floats (&totals)[kPairs][2]) {
  constexpr int kPartSteps = kSteps / L::kParts;
  Ints sums[kPairs][2] = {};
  if constexpr (L::kIsOffset) {
    OUTRIDER_UNROLL
    for (int p = 0; p < kPairs; ++p) sums[p][0] = sums[p][1] = Ints(x[p * x_stride].corrections[part]);
  }
  OUTRIDER_UNROLL
  for (int i = 0; i < kPartSteps; ++i) {
    const int step = part * kPartSteps + i;
    const WordsPair w = load_step<L>(block, step, vector);
    OUTRIDER_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      const Words rows = x[p * x_stride].values[step];
      sums[p][0] = dot_2x2(sums[p][0], rows, w.low), sums[p][1] = dot_2x2(sums[p][1], rows, w.high);
    }
  }
  const Floats scales = L::load_scales(block, factors, vector, part);
  OUTRIDER_UNROLL
  for (int i = 0; i < 2 * kPairs; ++i) {
    const int p = i / 2, half = i % 2;
    const Floats scale = join_halves(scales, scales, half) * x[p * x_stride].scale;
    totals[p][half] = multiply_add(to_floats(sums[p][half]), scale, totals[p][half]);
  }
  if constexpr (L::kMinima) {
    const Floats minima = L::load_minima(block, factors, vector, part);
    OUTRIDER_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int p = i / 2, half = i % 2;
      const Floats sum = Floats(x[p * x_stride].corrections[part]);
      totals[p][half] = multiply_add(join_halves(minima, minima, half), sum, totals[p][half]);
    }
  }
}

// A panel's results for one pair of rows.
using Squares = Floats[kPanelVectors][2];

// Adds x panel to `out`, for kPairs pairs.
template <class L, int kPairs>
__attribute__((noinline)) void multiply_pair_tile(const uint8_t* panel, int blocks, const PairBlock<L::kParts>* x,
                                                  int x_stride, Lookahead ahead, Squares* out) {
  Floats totals[kPanelVectors][kPairs][2];
  OUTRIDER_UNROLL
  for (int i = 0; i < 4 * kPairs; ++i) totals[i / 2 % 2][i / 4][i % 2] = out[i / 4][i / 2 % 2][i % 2];
  for (int b = 0; b < blocks; ++b, ++x) {
    ahead.step();
    OUTRIDER_UNROLL
    for (int i = 0; i < kPanelVectors * L::kParts; ++i) {
      const int vector = i / L::kParts, part = i % L::kParts;
      if constexpr (kPairs > 2) asm("" : "+r"(x));  // or the rows stay in registers for the next vector, and spill
      multiply_squares<L>(panel + L::block_at(b), panel + L::factors_at(b), vector, part, x, x_stride, totals[vector]);
    }
  }
  OUTRIDER_UNROLL
  for (int i = 0; i < 4 * kPairs; ++i) out[i / 4][i / 2 % 2][i % 2] = totals[i / 2 % 2][i / 4][i % 2];
}

template <class L>
void multiply_pair_tiles(const uint8_t* panel, int blocks, const Pairs<L::kParts>& x, Lookahead ahead, Squares* out) {
  const int tiles = ceil_div(x.count, kTilePairs);
  for (int tile = 0, pair = 0; tile < tiles; ++tile, ahead.next += blocks * ahead.bytes) {
    const int pairs = ceil_div(x.count - pair, tiles - tile);
    with_constant<kTilePairs>(pairs, [&](auto size) {
      multiply_pair_tile<L, size.value>(panel, blocks, x.first + pair * x.stride, x.stride, ahead, out + pair);
    });
    pair += pairs;
  }
}

// Adds the products with `blocks` blocks of a panel, which begin a superblock. It fetches as many bytes from `next` on.
template <class L>
void multiply_piece(const Matrix& matrix, const uint8_t* piece, int blocks, const Pairs<L::kParts>& x, uintptr_t next,
                    Squares* out) {
  const int tiles = ceil_div(x.count, kTilePairs);
  const int super_bytes = kPanelOutputs * output_bytes(matrix.format, kSuperBlocks * kBlockInputs);
  if constexpr (!L::kIsUnpacked) {
    if (tiles <= 2) return multiply_pair_tiles<L>(piece, blocks, x, {next, super_bytes / kSuperBlocks / tiles}, out);
  }
  UnpackedBlock run[kZippedBlocks];
  const auto* zipped = reinterpret_cast<const uint8_t*>(run);
  for (int first = 0; first < blocks; first += kZippedBlocks) {
    const int count = std::min(kZippedBlocks, blocks - first), offset = first / kSuperBlocks * super_bytes;
    Lookahead ahead{next + offset, super_bytes / kSuperBlocks / (kPanelVectors + tiles)};
    if constexpr (L::kIsUnpacked) {
      decoder_of(matrix.format)(piece + offset, count, matrix.grid, ahead, run);
      zip_run<L>(zipped, count, {0, 0}, run);
    } else {
      zip_run<L>(piece + offset, count, ahead, run);
    }
    ahead.next += kPanelVectors * count * ahead.bytes;
    multiply_pair_tiles<ZippedLayout<L::kParts, L::kMinima>>(zipped, count, {x.first + first, x.count, x.stride}, ahead,
                                                             out);
  }
}

// Takes the inputs in spans, whose pairs fit a buffer. Few rows have long spans, and so read their panels in order.
template <class L, int kMostPairs>
__attribute__((noinline)) void multiply_spans(const StagedMatrix& matrix, int first_row, int rows, int first_output,
                                              int panels, Squares (*out)[kMostPairs]) {
  static_assert(kPairedBlocks / kMostPairs >= kSuperBlocks);
  const int blocks = ceil_div(matrix.in_features, kBlockInputs), pairs = ceil_div(rows, 2);
  const int span = kPairedBlocks / pairs / kSuperBlocks * kSuperBlocks;
  const auto piece_at = [&](int panel, int block) {
    return panel_of(matrix, first_output + panel * kPanelOutputs) +
           kPanelOutputs * output_bytes(matrix.format, block * kBlockInputs);
  };
  PairBlock<L::kParts> paired[kPairedBlocks];
  for (int first = 0; first < blocks; first += span) {
    const int count = std::min(span, blocks - first);
    for (int row = 0; row < rows; row += 2) {
      const int partner = std::min(row + 1, rows - 1);  // an odd row is its own
      pair_rows(staged_row<L>(matrix, first_row + row) + first, staged_row<L>(matrix, first_row + partner) + first,
                count, paired + row / 2 * count);
    }
    for (int panel = 0; panel < panels; ++panel) {
      const bool is_last_span = first + count == blocks, is_last_panel = panel + 1 == panels;
      const uint8_t* next = !is_last_panel ? piece_at(panel + 1, first)
                            : is_last_span ? piece_at(panels, 0)
                                           : piece_at(0, first + count);
      multiply_piece<L>(matrix, piece_at(panel, first), count, {paired, pairs, count}, address_of(next), out[panel]);
    }
  }
}

// As `multiply_task`, for a quantised matrix.
template <class Task, int kMostRows, int kVectors>
void multiply_in_pairs(const StagedMatrix& matrix, const Task& task, Floats (&sums)[kMostRows][kVectors]) {
  static_assert(kMostRows % 2 == 0);
  const int panels = ceil_div(task.outputs, kPanelOutputs);
  Squares squares[kVectors / kPanelVectors][kMostRows / 2];
  for (int panel = 0; panel < panels; ++panel) std::memset(squares[panel], 0, ceil_div(task.rows, 2) * sizeof(Squares));
  with_layout(matrix.format, [&](auto layout) {
    using L = decltype(layout);
    if constexpr (L::kQuantised)
      multiply_spans<L>(matrix, task.first_row, task.rows, task.first_output, panels, squares);
  });
  for (int row = 0; row < task.rows; ++row) {
    for (int v = 0; v < panels * kPanelVectors; ++v) {
      const Floats(&halves)[2] = squares[v / kPanelVectors][row / 2][v % kPanelVectors];
      sums[row][v] = join_halves(halves[0], halves[1], row % 2);
    }
  }
}

}  // namespace outrider::OUTRIDER_ISA
