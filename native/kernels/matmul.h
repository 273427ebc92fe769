// The matmul kernel. Threads split rows and outputs, never the sum over the inputs.
#pragma once

#include "kernels/matmul_tile.h"
#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kTaskRows = 64;  // their staged activations stay in L2
constexpr int kTaskOutputs = 64;
constexpr int kStreamAhead = 4096;  // bytes

using TaskSums = Floats[kTaskRows][kTaskOutputs / kLanes];

template <class L>
StagedBlock<L>* staged_row(const StagedMatrix& matrix, int64_t row) {
  return reinterpret_cast<StagedBlock<L>*>(matrix.staged) + row * ceil_div(matrix.in_features, kBlockInputs);
}

struct MatmulTask {
  int first_row, rows, first_output, outputs;
};

template <class L>
void multiply_task(const StagedMatrix& matrix, const MatmulTask& task, TaskSums& sums) {
  const int blocks = ceil_div(matrix.in_features, kBlockInputs), tiles = ceil_div(task.rows, kTileRows);
  for (int output = 0; output < task.outputs; output += kPanelOutputs) {
    const uint8_t* panel = L::panel(matrix, (task.first_output + output) / kPanelOutputs);
    // Several tiles go over a panel, and each fetches a share of the next, so that memory never rests.
    Lookahead ahead{address_of(panel) + (tiles == 1 ? kStreamAhead : blocks * L::kBlockBytes), L::kBlockBytes / tiles};
    for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.next += blocks * ahead.bytes) {
      const int rows = ceil_div(task.rows - row, tiles - tile);
      Floats out[kTileRows][kPanelVectors];
      with_constant<kTileRows>(rows, [&](auto size) {
        multiply_tile<L, size.value>(panel, staged_row<L>(matrix, task.first_row + row), blocks, ahead, out);
      });
      for (int r = 0; r < rows; ++r, ++row) std::memcpy(&sums[row][output / kLanes], out[r], sizeof out[r]);
    }
  }
}

inline void project(const Projection& op, const MatmulTask& task) {
  TaskSums sums, gates;
  const auto multiply = [&](const StagedMatrix& matrix, TaskSums& into) {
    with_layout(matrix.format, [&](auto layout) { multiply_task<decltype(layout)>(matrix, task, into); });
  };
  if (op.gate.data) multiply(op.gate, gates);
  multiply(op.weight, sums);
  for (int r = 0; r < task.rows; ++r) {
    float* out = op.out[task.first_row + r] + task.first_output;
    const float* addend = op.addend.data ? op.addend[task.first_row + r] + task.first_output : nullptr;
    for_vectors(task.outputs, [&](int i, auto lanes) {
      Floats value = sums[r][i / kLanes];
      if (op.gate.data) value = silu(gates[r][i / kLanes]) * value;
      lanes.store(out + i, addend ? value + lanes.load(addend + i) : value);
    });
  }
}

inline void execute(const Matmul& op, const Step& step, Worker& worker) {
  const int forms = static_cast<int>(op.stagings.size());
  parallel_for_rows(worker, step.rows * forms, op.x.width, [&](int item) {
    const StagedMatrix& matrix = op.stagings[item % forms];
    with_layout(matrix.format, [&](auto layout) {
      using L = decltype(layout);
      stage_row<L>(op.x[item / forms], matrix, staged_row<L>(matrix, item / forms));
    });
  });

  int strips = 0;
  for (const Projection& projection : op.projections) strips += ceil_div(projection.out.width, kTaskOutputs);
  worker.parallel_for(ceil_div(step.rows, kTaskRows) * strips, [&](int task) {
    const int first_row = task / strips * kTaskRows;
    int output = task % strips * kTaskOutputs;
    const Projection* projection = op.projections.data();
    for (; output >= projection->out.width; ++projection)
      output -= ceil_div(projection->out.width, kTaskOutputs) * kTaskOutputs;
    project(*projection, {first_row, std::min(kTaskRows, step.rows - first_row), output,
                          std::min(kTaskOutputs, projection->out.width - output)});
  });
}

}  // namespace outrider::OUTRIDER_ISA
