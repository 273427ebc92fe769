// The short convolution in front of a recurrent layer.
#pragma once

#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kConvChannels = 512;  // per task

inline void convolve(const CausalConv& op, const Chunk& chunk, int first, int channels) {
  static constexpr float kZeros[kConvChannels] = {};
  const int history = op.num_taps - 1;
  const auto window_row = [&](int index) { return op.window.at<float>(chunk.slot) + index * op.x.width + first; };
  const auto input_at = [&](int position) -> const float* {
    if (position < 0) return kZeros;
    if (position < chunk.committed) return window_row(position - chunk.committed + history);
    if (position < chunk.start) return op.log.row(chunk.slot, position) + first;
    return op.x[chunk.first_row + position - chunk.start] + first;
  };

  const float *taps[kMaxConvTaps], *inputs[kMaxConvTaps];
  for (int t = 0; t <= history; ++t) taps[t] = op.taps[t] + first;
  for (int row = 0; row < chunk.rows; ++row) {
    for (int t = 0; t <= history; ++t) inputs[t] = input_at(chunk.start + row - history + t);
    float* out = op.out[chunk.first_row + row] + first;
    // Rows lie too far apart for the processor to foresee them.
    const int later = chunk.first_row + std::min(row + 2, chunk.rows - 1);
    const float *later_x = op.x[later] + first, *later_out = op.out[later] + first;
    for_vectors(channels, [&](int i, auto lanes) {
      __builtin_prefetch(later_x + i), __builtin_prefetch(later_out + i, 1);
      Floats sum{};
      for (int t = 0; t <= history; ++t) sum = multiply_add(lanes.load(taps[t] + i), lanes.load(inputs[t] + i), sum);
      lanes.store(out + i, silu(sum));
    });
  }

  // The window first: it may need rows of the log that are about to be overwritten.
  for (int t = 0; t < history; ++t)
    std::memmove(window_row(t), input_at(chunk.commit_to - history + t), channels * sizeof(float));
  for (int position = std::max(chunk.start, chunk.commit_to); position < chunk.end(); ++position)
    std::memcpy(op.log.row(chunk.slot, position) + first, input_at(position), channels * sizeof(float));
}

inline void execute(const CausalConv& op, const Step& step, Worker& worker) {
  const int groups = ceil_div(op.x.width, kConvChannels);
  worker.parallel_for(step.chunks.size() * groups, [&](int task) {
    const int first = task % groups * kConvChannels;
    convolve(op, step.chunks[task / groups], first, std::min(kConvChannels, op.x.width - first));
  });
}

}  // namespace outrider::OUTRIDER_ISA
