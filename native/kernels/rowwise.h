// Kernels in which each row stands alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "instructions.h"
#include "simd/vector.h"
#include "team.h"

namespace outrider::OUTRIDER_ISA {

// body(row) for each row, in tasks large enough to be worth claiming.
template <class Body>
void share_rows(Worker& worker, int rows, int width, Body&& body) {
  const int per_task = std::max(1, 8192 / width);
  worker.share(ceil_div(rows, per_task), [&](int task) {
    for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
  });
}

inline void execute(const Norm& op, const Step& step, Worker& worker) {
  share_rows(worker, step.rows, op.x.width, [&](int row) {
    for (int first = 0; first < op.x.width; first += op.group) {
      const float* x = op.x[row] + first;
      float* out = op.out[row] + first;
      Floats squares{};
      for_vectors(op.group, [&](int i, auto lanes) {
        const Floats value = lanes.load(x + i);
        squares = multiply_add(value, value, squares);
      });
      const float scale = op.gain / std::sqrt(sum_lanes(squares) / op.group + op.eps);
      const float* weight = op.weight.data;
      for_vectors(op.group, [&](int i, auto lanes) {
        const Floats scaled = lanes.load(x + i) * scale;
        lanes.store(out + i, weight ? scaled * lanes.load(weight + i) : scaled);
      });
    }
  });
}

inline Floats softplus(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane)
    if (x[lane] < 20.f) x[lane] = std::log1p(std::exp(x[lane]));
  return x;
}

inline void execute(const Pointwise& op, const Step& step, Worker& worker) {
  const auto apply = [&](auto function) {
    share_rows(worker, step.rows, op.out.width, [&](int row) {
      const float *a = op.a[row], *b = op.b.data ? op.b[row] : a;
      float* out = op.out[row];
      for_vectors(op.out.width,
                  [&](int i, auto lanes) { lanes.store(out + i, function(lanes.load(a + i), lanes.load(b + i))); });
    });
  };
  switch (op.function) {
    case Function::kCopy:
      return apply([](Floats a, Floats) { return a; });
    case Function::kAdd:
      return apply([](Floats a, Floats b) { return a + b; });
    case Function::kSigmoid:
      return apply([](Floats a, Floats) { return sigmoid(a); });
    case Function::kSigmoidGate:
      return apply([](Floats a, Floats b) { return sigmoid(a) * b; });
    case Function::kSiluGate:
      return apply([](Floats a, Floats b) { return silu(a) * b; });
    case Function::kSoftplusDecay:
      return apply([](Floats a, Floats b) { return exponential(softplus(a) * b); });
  }
}

inline void execute(const RopeAngles& op, const Step& step, Worker& worker) {
  const int pairs = static_cast<int>(op.frequencies.size());
  share_rows(worker, step.rows, op.out.width, [&](int row) {
    for (int i = 0; i < pairs; ++i) {
      // The product is rounded to f32, as it was in training.
      const float angle = static_cast<float>(step.positions[row]) * op.frequencies[i];
      op.out[row][i] = op.gain * std::cos(angle);
      op.out[row][pairs + i] = op.gain * std::sin(angle);
    }
  });
}

inline void execute(const Rope& op, const Step& step, Worker& worker) {
  const int pairs = op.angles.width / 2;
  share_rows(worker, step.rows, op.x.width, [&](int row) {
    const float* angles = op.angles[row];
    for (int first = 0; first < op.x.width; first += op.head_dim) {
      const float* x = op.x[row] + first;
      float* out = op.out[row] + first;
      for_vectors(pairs, [&](int i, auto lanes) {
        const Floats low = lanes.load(x + i), high = lanes.load(x + pairs + i);
        const Floats cos = lanes.load(angles + i), sin = lanes.load(angles + pairs + i);
        lanes.store(out + i, low * cos - high * sin);
        lanes.store(out + pairs + i, high * cos + low * sin);
      });
      std::memcpy(out + 2 * pairs, x + 2 * pairs, (op.head_dim - 2 * pairs) * sizeof(float));
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
