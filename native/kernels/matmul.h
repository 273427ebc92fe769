// The matmul kernel. Threads split rows and outputs, never the sum over the inputs.
#pragma once

#include "kernels/decoders.h"
#include "kernels/matmul_tile.h"
#include "kernels/rowwise.h"
#ifdef OUTRIDER_DOT_2X2
#include "kernels/matmul_pairs.h"
#endif

namespace outrider::OUTRIDER_ISA {

constexpr int kTaskRows = 64;       // their staged activations stay in L2
constexpr int kStreamAhead = 4096;  // bytes
constexpr int kRunBlocks = 16;      // unpacked, they stay in L1
constexpr int kStagingCost = 8;     // of a value, over that of a plain row kernel

using TaskSums = Floats[kTaskRows][kTaskOutputs / kLanes];

struct MatmulTask {
  int first_row, rows, first_output, outputs;
};

// Multiplies the task's rows by `count` blocks of a panel, a tile at a time.
template <class L>
void multiply_rows(const StagedMatrix& matrix, const MatmulTask& task, const uint8_t* blocks, int first, int count,
                   Lookahead ahead, PanelSums out) {
  const int x_stride = ceil_div(matrix.in_features, kBlockInputs), tiles = ceil_div(task.rows, kTileRows);
  const StagedBlock<L>* x = staged_row<L>(matrix, task.first_row) + first;
  const int least = task.rows / tiles, taller = task.rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.next += count * ahead.bytes) {
    const int rows = least + (tile < taller);
    with_constant<kTileRows>(rows, [&](auto size) {
      multiply_tile<L, size.value>(blocks, count, x + int64_t{row} * x_stride, x_stride, ahead, {out[row]});
    });
    row += rows;
  }
}

// A lone row takes each coded block from the registers that it was decoded into.
template <int kRow>
void multiply_coded_row(const StagedMatrix& matrix, int row, const uint8_t* coded, PanelSums out) {
  using L = LayoutOfRow<kRow>;
  constexpr GgmlBlock kStored = kFormats[kRow].ggml;
  constexpr int kBlocks = kStored.weights / kBlockInputs, kBytes = kPanelOutputs * kStored.bytes;
  Lookahead ahead{address_of(coded) + kStreamAhead, kBytes / kBlocks};
  Floats totals[1][kPanelVectors] = {};
  const StagedBlock<L>* x = staged_row<L>(matrix, row);
  for (const auto* end = x + matrix.in_features / kBlockInputs; x < end; coded += kBytes) {
    GridIndices indices;
    if constexpr (kStored.grid_entries != 0) find_indices<kRow>(coded, indices);
    OUTRIDER_ROLLED
    for (int block = 0; block < kBlocks; ++block, ++x) {
      ahead.step();
      UnpackedBlock unpacked;
      OUTRIDER_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector)
        decode_block(CodedBlock<kRow>{coded, vector, matrix.grid, &indices}, block, {unpacked, vector});
      multiply_block<L, 1>(reinterpret_cast<const uint8_t*>(&unpacked), nullptr, x, 0, totals);
    }
  }
  out[0][0] = totals[0][0], out[0][1] = totals[0][1];
}

// Unpacks a panel a run at a time, once for all the tiles.
template <class L>
void multiply_runs(const StagedMatrix& matrix, const MatmulTask& task, const uint8_t* panel, Decoder decode,
                   PanelSums out) {
  const int blocks = ceil_div(matrix.in_features, kBlockInputs), tiles = ceil_div(task.rows, kTileRows);
  const int super_bytes = kPanelOutputs * output_bytes(matrix.format, kSuperBlocks * kBlockInputs);
  const int pace = super_bytes / kSuperBlocks / (kPanelVectors + tiles);
  const int run = tiles == 1 ? kSuperBlocks : kRunBlocks;
  UnpackedBlock unpacked[kRunBlocks];
  for (int row = 0; row < task.rows; ++row) out[row][0] = out[row][1] = Floats{};
  for (int first = 0; first < blocks; first += run) {
    const int count = std::min(run, blocks - first);
    const uint8_t* coded = panel + int64_t{first} / kSuperBlocks * super_bytes;
    Lookahead ahead{address_of(coded) + std::max(kStreamAhead, run / kSuperBlocks * super_bytes), pace};
    decode(coded, count, matrix.grid, ahead, unpacked);
    ahead.next += kPanelVectors * count * pace;
    multiply_rows<L>(matrix, task, reinterpret_cast<const uint8_t*>(unpacked), first, count, ahead, out);
  }
}

// Whether integers cost enough to unpack that tiles should share the work. AVX-512's taller tiles gain nothing.
template <class L>
constexpr bool kSharesUnpacking = kLikeShortSums && kTileRows == 4 && L::kBits < 8 && (L::kBits > 4 || L::kMinima);

// Several tiles go over a panel, and each fetches a share of what comes next, so that memory never rests.
template <class L>
void multiply_panel(const StagedMatrix& matrix, const MatmulTask& task, const uint8_t* panel, PanelSums out) {
  if constexpr (L::kIsUnpacked) {
    if (task.rows > 1) return multiply_runs<L>(matrix, task, panel, decoder_of(matrix.format), out);
    with_row(matrix.format, [&](auto row) {
      constexpr int kRow = decltype(row)::value;
      if constexpr (std::is_same_v<LayoutOfRow<kRow>, L>) multiply_coded_row<kRow>(matrix, task.first_row, panel, out);
    });
  } else {
    const int blocks = ceil_div(matrix.in_features, kBlockInputs), tiles = ceil_div(task.rows, kTileRows);
    if constexpr (kSharesUnpacking<L>) {
      using Unpacked = UnpackedLayout<L::kParts, L::kMinima, L::kShortTerms>;
      if (tiles > 2) return multiply_runs<Unpacked>(matrix, task, panel, unpack_run<L>, out);
    }
    const uintptr_t next = address_of(panel) + (tiles == 1 ? kStreamAhead : blocks * L::kBlockBytes);
    multiply_rows<L>(matrix, task, panel, 0, blocks, {next, L::kBlockBytes / tiles}, out);
  }
}

// A lone row takes a block from each of the task's panels in turn, so that each is a stream to the processor's own
// prefetcher. On Zen 3 that reads an eighth faster than asking ahead does. Narrower weights gain nothing.
template <class L>
__attribute__((noinline)) void multiply_abreast(const StagedMatrix& matrix, const MatmulTask& task, TaskSums& sums) {
  const int blocks = ceil_div(matrix.in_features, kBlockInputs), panels = ceil_div(task.outputs, kPanelOutputs);
  const int64_t panel_bytes = kPanelOutputs * output_bytes(matrix.format, matrix.in_features);
  const uint8_t* first = panel_of(matrix, task.first_output);
  const StagedBlock<L>* x = staged_row<L>(matrix, task.first_row);
  Floats totals[kTaskOutputs / kPanelOutputs][1][kPanelVectors] = {};
  for (int b = 0; b < blocks; ++b) {
    OUTRIDER_ROLLED
    for (int p = 0; p < panels; ++p) {
      const uint8_t* panel = first + p * panel_bytes;
      multiply_block<L, 1>(panel + L::block_at(b), panel + L::factors_at(b), x + b, 0, totals[p]);
    }
  }
  std::memcpy(sums[0], totals, sizeof totals);
}

// Of the kernel sets, only AVX2 has been measured.
template <class L>
constexpr bool can_read_abreast() {
  if constexpr (kLanes == 8 && !L::kIsUnpacked) return L::kBits >= 8;
  else return false;
}

inline void multiply_task(const StagedMatrix& matrix, const MatmulTask& task, TaskSums& sums) {
#ifdef OUTRIDER_DOT_2X2
  if (task.rows > 1 && is_quantised(matrix.format)) return multiply_in_pairs(matrix, task, sums);
#endif
  with_layout(matrix.format, [&](auto layout) {
    using L = decltype(layout);
    if constexpr (can_read_abreast<L>()) {
      if (task.rows == 1 && !cpu::prefers_interleaved_reads()) return multiply_abreast<L>(matrix, task, sums);
    }
    for (int output = 0; output < task.outputs; output += kPanelOutputs) {
      const uint8_t* panel = panel_of(matrix, task.first_output + output);
      multiply_panel<L>(matrix, task, panel, {sums[0] + output / kLanes});
    }
  });
}

inline void project(const Projection& op, const MatmulTask& task) {
  TaskSums sums, gates;
  if (op.gate.data) multiply_task(op.gate, task, gates);
  multiply_task(op.weight, task, sums);
  const int together = task.outputs == kTaskOutputs ? task.rows : 1;  // whole rows lie end to end
  for (int r = 0; op.gate.data && r < task.rows; r += together)
    apply_formula(op.gating, floats_of(gates[r]), floats_of(sums[r]), floats_of(sums[r]), together * task.outputs);
  for (int r = 0; r < task.rows; ++r) {
    float* out = op.out[task.first_row + r] + task.first_output;
    const float* addend = op.addend.data ? op.addend[task.first_row + r] + task.first_output : nullptr;
    for_vectors(task.outputs, [&](int i, auto lanes) {
      const Floats value = load(floats_of(sums[r]) + i);
      lanes.store(out + i, addend ? value + lanes.load(addend + i) : value);
    });
  }
}

inline int count_strips(const Matmul& op, int strip_outputs) {
  int strips = 0;
  for (const Projection& projection : op.projections) strips += ceil_div(projection.out.width, strip_outputs);
  return strips;
}

inline void execute(const Matmul& op, const Step& step, Worker& worker) {
  const int forms = static_cast<int>(op.stagings.size());
  parallel_for_rows(worker, step.rows * forms, op.x.width * kStagingCost,
                    [&](int item) { stage_row(op.stagings[item % forms], op.x[item / forms], item / forms); });

  // With few tasks to a thread, narrower ones leave less to wait for at the end.
  const int groups = ceil_div(step.rows, kTaskRows);
  const bool are_few = int64_t{groups} * count_strips(op, kTaskOutputs) < 8 * worker.num_threads();
  const int width = are_few ? kColumnGroup : kTaskOutputs, strips = count_strips(op, width);
  worker.parallel_for(groups * strips, [&](int task) {
    const int first_row = task / strips * kTaskRows;
    int output = task % strips * width;
    const Projection* projection = op.projections.data();
    for (; output >= projection->out.width; ++projection) output -= ceil_div(projection->out.width, width) * width;
    project(*projection, {first_row, std::min(kTaskRows, step.rows - first_row), output,
                          std::min(width, projection->out.width - output)});
  });
}

}  // namespace outrider::OUTRIDER_ISA
