// The kernels that read a value's last few positions: a short convolution, and a plain copy of them.
#pragma once

#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kConvChannels = 512;  // per task

// Some channels of one chunk's inputs, by position.
struct HistoryStrip {
  const History& inputs;
  const Chunk& chunk;
  int first, channels;

  float* window_row(int64_t index) const {
    return inputs.window.at<float>(chunk.slot) + index * inputs.x.width + first;
  }

  const float* at(int position) const {
    static constexpr float kZeros[kConvChannels] = {};
    if (position < 0) return kZeros;
    if (position < chunk.committed) return window_row(position - chunk.committed + inputs.length);
    if (position < chunk.start) return inputs.log.row(chunk.slot, position) + first;
    return inputs.x[chunk.first_row + position - chunk.start] + first;
  }

  // The window first: it may need rows of the log that are about to be overwritten.
  void commit() const {
    for (int t = 0; t < inputs.length; ++t)
      std::memmove(window_row(t), at(chunk.commit_to - inputs.length + t), channels * sizeof(float));
    for (int position = std::max(chunk.start, chunk.commit_to); position < chunk.end(); ++position)
      std::memcpy(inputs.log.row(chunk.slot, position) + first, at(position), channels * sizeof(float));
  }
};

// body(strip) for each strip of each chunk, which is then committed.
template <class Body>
void parallel_for_history(const History& inputs, const Step& step, Worker& worker, Body&& body) {
  const int groups = ceil_div(inputs.x.width, kConvChannels);
  worker.parallel_for(step.chunks.size() * groups, [&](int task) {
    const int first = task % groups * kConvChannels;
    const HistoryStrip strip{inputs, step.chunks[task / groups], first,
                             std::min(kConvChannels, inputs.x.width - first)};
    body(strip);
    strip.commit();
  });
}

inline void convolve(const CausalConv& op, const HistoryStrip& strip) {
  const Chunk& chunk = strip.chunk;
  const int first = strip.first, num_taps = op.num_taps;
  const float *taps[kMaxConvTaps], *inputs[kMaxConvTaps], *bias = op.bias.data ? op.bias.data + first : nullptr;
  const bool has_silu = op.silu;
  for (int t = 0; t < num_taps; ++t) taps[t] = op.taps[t] + first;
  for (int row = 0; row < chunk.rows; ++row) {
    for (int t = 0; t < num_taps; ++t) inputs[t] = strip.at(chunk.start + row - op.inputs.length + t * op.dilation);
    float* out = op.out[chunk.first_row + row] + first;
    // Rows lie too far apart for the processor to foresee them.
    const int later = chunk.first_row + std::min(row + 2, chunk.rows - 1);
    const float *later_x = op.inputs.x[later] + first, *later_out = op.out[later] + first;
    for_strips<4>(strip.channels, [&](int i, auto vectors, auto lanes) OUTRIDER_LAMBDA {
      Floats sums[vectors.value];
      OUTRIDER_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const int at = i + v * kLanes;
        if (v * sizeof(Floats) % 64 == 0) __builtin_prefetch(later_x + at), __builtin_prefetch(later_out + at, 1);
        sums[v] = bias ? lanes.load(bias + at) : Floats{};
      }
      for (int t = 0; t < num_taps; ++t) {
        const float *tap = taps[t] + i, *input = inputs[t] + i;
        OUTRIDER_UNROLL
        for (int v = 0; v < vectors.value; ++v)
          sums[v] = multiply_add(lanes.load(tap + v * kLanes), lanes.load(input + v * kLanes), sums[v]);
      }
      if (has_silu) silus(sums);
      OUTRIDER_UNROLL
      for (int v = 0; v < vectors.value; ++v) lanes.store(out + i + v * kLanes, sums[v]);
    });
  }
}

inline void execute(const CausalConv& op, const Step& step, Worker& worker) {
  parallel_for_history(op.inputs, step, worker, [&](const HistoryStrip& strip) { convolve(op, strip); });
}

inline void execute(const Earlier& op, const Step& step, Worker& worker) {
  parallel_for_history(op.inputs, step, worker, [&](const HistoryStrip& strip) {
    for (int row = 0; row < strip.chunk.rows; ++row) {
      float* out = op.out[strip.chunk.first_row + row] + strip.first;
      for (int back = 1; back <= op.inputs.length; ++back, out += op.inputs.x.width)
        std::memcpy(out, strip.at(strip.chunk.start + row - back), strip.channels * sizeof(float));
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
