// Kernels in which each row stands alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "instructions.h"
#include "simd/vector.h"
#include "thread_pool.h"

namespace outrider::OUTRIDER_ISA {

// body(row) for each row, in tasks large enough to be worth claiming.
template <class Body>
void parallel_for_rows(Worker& worker, int rows, int width, Body&& body) {
  const int per_task = std::max(1, 8192 / width);
  worker.parallel_for(ceil_div(rows, per_task), [&](int task) {
    for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) body(row);
  });
}

inline void execute(const Norm& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.x.width, [&](int row) {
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

// max(x, 0) + log(1 + u), with u = e^-|x|. That logarithm is 2 atanh(u / (2 + u)), whose series is short.
OUTRIDER_INLINE Floats softplus(Floats x) {
  const Floats u = exponential(-magnitude(x)), z = u / (2.f + u);
  Floats series = splat(2.f / 15);
  OUTRIDER_UNROLL
  for (const float term : {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = multiply_add(series, z * z, splat(term));
  return multiply_add(series, z, larger(x, Floats{}));
}

OUTRIDER_INLINE Floats capped(Floats x, float cap) {
  if (cap == 0) return x;
  return multiply_add(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap));
}

OUTRIDER_INLINE Floats activate(Glu glu, Floats gate, Floats up) {
  return capped(gate, glu.gate_cap) / (1.f + exponential(-gate)) * capped(up, glu.up_cap);
}

inline void execute(const Pointwise& op, const Step& step, Worker& worker) {
  const auto apply = [&](auto function) {
    parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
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
    case Function::kBoundedDecay:
      return apply([&](Floats a, Floats b) { return exponential(op.first * sigmoid(-a * b)); });
    case Function::kSitu:
      return apply([&](Floats a, Floats b) { return activate({op.first, op.second}, a, b); });
  }
}

inline void execute(const Repeat& op, const Step& step, Worker& worker) {
  const int times = op.out.width / op.x.width;
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    for (int i = 0; i < op.x.width; ++i) std::fill_n(op.out[row] + i * times, times, op.x[row][i]);
  });
}

// The softmax is kept running, so each value is read while it is in the cache.
inline void execute(const Mix& op, const Step& step, Worker& worker) {
  const int width = op.out.width;
  parallel_for_rows(worker, step.rows, width, [&](int row) {
    float *out = op.out[row], top = -kInfinity, total = 0;
    std::fill_n(out, width, 0.f);
    for (const Rows& values : op.values) {
      const float* x = values[row];
      Floats squares{}, products{};
      for_vectors(width, [&](int i, auto lanes) {
        const Floats value = lanes.load(x + i);
        squares = multiply_add(value, value, squares);
        products = multiply_add(value, lanes.load(op.norm.data + i) * lanes.load(op.query.data + i), products);
      });
      const float score = sum_lanes(products) / std::sqrt(sum_lanes(squares) / width + op.eps);
      const float new_top = std::max(top, score);
      const Floats kept = exponential(splat(top - new_top)), added = exponential(splat(score - new_top));
      for_vectors(width, [&](int i, auto lanes) {
        lanes.store(out + i, multiply_add(lanes.load(x + i), added, lanes.load(out + i) * kept));
      });
      top = new_top, total = total * kept[0] + added[0];
    }
    for_vectors(width, [&](int i, auto lanes) { lanes.store(out + i, lanes.load(out + i) / total); });
  });
}

inline void execute(const RopeAngles& op, const Step& step, Worker& worker) {
  const int pairs = static_cast<int>(op.frequencies.size());
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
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
  parallel_for_rows(worker, step.rows, op.x.width, [&](int row) {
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
