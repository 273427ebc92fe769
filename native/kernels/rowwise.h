// Kernels in which each row stands alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "elementary.h"
#include "kernels/formulas.h"
#include "simd/row_sum.h"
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
      RowSum squares(step.is_universal);
      for_vectors(op.group, [&](int i, auto lanes) {
        const Floats value = lanes.load(x + i);
        squares.add_product(value, value);
      });
      const float scale = op.clips ? std::min(op.gain / (std::sqrt(squares.total()) + op.eps), 1.f)
                                   : op.gain / std::sqrt(squares.total() / op.group + op.eps);
      const float* weight = op.weight.width > op.group ? op.weight.data + first : op.weight.data;
      for_vectors(op.group, [&](int i, auto lanes) {
        const Floats scaled = lanes.load(x + i) * scale;
        lanes.store(out + i, weight ? scaled * lanes.load(weight + i) : scaled);
      });
    }
  });
}

inline void execute(const LayerNorm& op, const Step& step, Worker& worker) {
  const int width = op.x.width;
  parallel_for_rows(worker, step.rows, width, [&](int row) {
    const float *x = op.x[row], *weight = op.weight.data, *bias = op.bias.data;
    float* out = op.out[row];
    RowSum sum(step.is_universal), squares(step.is_universal);
    for_vectors(width, [&](int i, auto lanes) { sum.add(lanes.load(x + i)); });
    const float mean = sum.total() / width;
    for_vectors(width, [&](int i, auto lanes) {
      lanes.store(out + i, lanes.load(x + i) - mean);
      const Floats centred = lanes.load(out + i);  // so that a tail's spare lanes are zeros again
      squares.add_product(centred, centred);
    });
    const float scale = 1 / std::sqrt(squares.total() / width + op.eps);
    for_vectors(width, [&](int i, auto lanes) {
      const Floats offset = bias ? lanes.load(bias + i) : Floats{};
      lanes.store(out + i, multiply_add(lanes.load(out + i) * scale, lanes.load(weight + i), offset));
    });
  });
}

inline void execute(const Clamp& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.x.width, [&](int row) {
    const float *x = op.x[row], low = *op.low[row], high = *op.high[row];
    float* out = op.out[row];
    for_vectors(op.x.width, [&](int i, auto lanes) { lanes.store(out + i, clamped(lanes.load(x + i), low, high)); });
  });
}

inline void execute(const Pointwise& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    apply_formula(op.formula, op.a[row], op.b.data ? op.b[row] : op.a[row], op.out[row], op.out.width);
  });
}

inline void execute(const Repeat& op, const Step& step, Worker& worker) {
  const int times = op.out.width / op.x.width;
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    for (int column = 0; column < op.x.width; ++column) {
      const float x = op.x[row][column];
      float* out = op.out[row] + column * times;
      if (op.factors.data) {
        const float* factors = op.factors[row] + column * times;
        for_vectors(times, [&](int i, auto lanes) { lanes.store(out + i, lanes.load(factors + i) * x); });
      } else {
        std::fill_n(out, times, x);
      }
    }
  });
}

inline void execute(const GroupSum& op, const Step& step, Worker& worker) {
  const int group = op.x.width / op.out.width;
  parallel_for_rows(worker, step.rows, op.x.width, [&](int row) {
    for (int column = 0; column < op.out.width; ++column) {
      RowSum sum(step.is_universal);
      for_vectors(group, [&](int i, auto lanes) { sum.add(lanes.load(op.x[row] + column * group + i)); });
      op.out[row][column] = sum.total();
    }
  });
}

inline void execute(const PositionGain& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, 1, [&](int row) {
    const int position = step.positions[row];
    const float periods = op.stepped ? 1 + position / op.period : std::max(1.f, (position + 1.f) / op.period);
    *op.out[row] = 1 + op.beta * (step.is_universal ? static_cast<float>(elementary::log(periods)) : std::log(periods));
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
      RowSum squares(step.is_universal), products(step.is_universal);
      for_vectors(width, [&](int i, auto lanes) {
        const Floats value = lanes.load(x + i), query = lanes.load(op.query[row] + i);
        squares.add_product(value, value);
        products.add_product(value, op.norm.data ? lanes.load(op.norm.data + i) * query : query);
      });
      const float product = products.total();
      const float score = op.norm.data ? product / std::sqrt(squares.total() / width + op.eps) : product * op.scale;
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
      const int axis = op.axes[i];
      const float position = op.positions.data
                                 ? op.positions[row][axis]
                                 : static_cast<float>(int64_t{step.rope_positions[row * kRopeAxes + axis]} + op.shift);
      const float angle = position * op.frequencies[i];  // rounded to f32, as it was in training
      const auto [cos, sin] =
          step.is_universal ? elementary::cos_sin(angle) : elementary::CosSin{std::cos(angle), std::sin(angle)};
      op.out[row][i] = op.gain * cos;
      op.out[row][pairs + i] = op.gain * sin;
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
