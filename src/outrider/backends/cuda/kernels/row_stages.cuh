// The stages that keep no state. They give the bits of native/kernels/rowwise.h, in universal arithmetic.
#pragma once

#include "../../elementary.h"
#include "row_sum.cuh"
#include "tile.cuh"

// Starts a chain, from memory. Each of the source's columns comes `times` times in a row.
struct Load {
  Rows source;
  int times;

  template <class Tile>
  DEVICE auto fetch(const Tile& tile) const {
    if (times == 1) return tile.load(source[tile.row] + tile.first);
    typename Tile::Values values{};
    tile.each([&](int i, int column) { values.at[i] = source[tile.row][(tile.first + column) / times]; });
    return values;
  }

  template <class Tile, class Values>
  DEVICE void apply(const Tile&, const Values& fetched, Values& x) const {
    x = fetched;
  }
};

template <int kFunction>
struct Pointwise {
  Load other;  // without data, it is x itself
  float first, second;
  bool is_swapped;  // x is the function's second value

  template <class Tile>
  DEVICE auto fetch(const Tile& tile) const {
    return other.source.data ? other.fetch(tile) : typename Tile::Values{};
  }

  template <class Tile, class Values>
  DEVICE void apply(const Tile& tile, const Values& others, Values& x) const {
    tile.each([&](int i, int) {
      const float own = x.at[i], b = other.source.data ? others.at[i] : own;
      x.at[i] = apply_formula({Function{kFunction}, first, second}, is_swapped ? b : own, is_swapped ? own : b);
    });
  }
};

// A tile is one group.
struct Norm {
  Rows weight;
  float eps, gain;
  bool clips;

  template <class Tile>
  DEVICE auto fetch(const Tile& tile) const {
    if (!weight.data) return typename Tile::Values{};
    return tile.load(weight.data + (weight.width > tile.count ? tile.first : 0));
  }

  template <class Tile, class Values>
  DEVICE void apply(const Tile& tile, const Values& weights, Values& x) const {
    const float scale = tile.reduce(x, [&](const float* group) {
      const float squares = sum_lanes(add_products(0, group, [&](int i) { return group[i]; }, tile.count));
      return clips ? smaller(1.f, gain / (sqrtf(squares) + eps)) : gain / sqrtf(squares / tile.count + eps);
    });
    tile.each([&](int i, int) { x.at[i] = weight.data ? x.at[i] * scale * weights.at[i] : x.at[i] * scale; });
  }
};

// A tile is one group. It leaves the chain as it is.
struct GroupSum {
  Rows sums;

  template <class Tile>
  DEVICE float* fetch(const Tile& tile) const {
    return sums[tile.row] + tile.index;
  }

  template <class Tile, class Values>
  DEVICE void apply(const Tile& tile, float* target, const Values& x) const {
    const float sum = tile.reduce(
        x, [&](const float* group) { return sum_lanes(add_products(0, group, [](int) { return 1.f; }, tile.count)); });
    if (threadIdx.x == 0) *target = sum;
  }
};

// A tile is one head.
struct Rope {
  Rows angles;

  template <class Values>
  struct Turns {
    Values cos, sin;
  };

  template <class Tile>
  DEVICE auto fetch(const Tile& tile) const {
    const int pairs = angles.width / 2;
    Turns<typename Tile::Values> turns{};
    tile.each([&](int i, int column) {
      const float* cos = angles[tile.row] + (column < pairs ? column : column - pairs);
      if (column < 2 * pairs) turns.cos.at[i] = cos[0], turns.sin.at[i] = cos[pairs];
    });
    return turns;
  }

  template <class Tile, class Values>
  DEVICE void apply(const Tile& tile, const Turns<Values>& turns, Values& x) const {
    const int pairs = angles.width / 2;
    const float* head = tile.share(x);
    tile.each([&](int i, int column) {
      const float kept = x.at[i] * turns.cos.at[i];
      if (column < pairs) x.at[i] = kept - head[column + pairs] * turns.sin.at[i];
      else if (column < 2 * pairs) x.at[i] = kept + head[column - pairs] * turns.sin.at[i];
    });
  }
};

// The base of the stages that start a chain from the row's position.
struct FromPosition {
  template <class Tile>
  DEVICE int fetch(const Tile& tile) const {
    return tile.step.positions[tile.row];
  }
};

struct RopeAngles : FromPosition {
  const float* frequencies;
  const int* axes;
  int pairs;
  float gain;
  int shift;

  template <class Tile, class Values>
  DEVICE void apply(const Tile& tile, int position, Values& x) const {
    tile.each([&](int i, int column) {
      const bool is_cos = tile.first + column < pairs;
      const int pair = tile.first + column - (is_cos ? 0 : pairs);
      const int64_t own = int64_t{position} + tile.step.image_rows[tile.row].rope_shifts[axes[pair]];
      const auto both = outrider::elementary::cos_sin(static_cast<float>(own + shift) * frequencies[pair]);
      x.at[i] = gain * (is_cos ? both.cos : both.sin);
    });
  }
};

struct PositionGain : FromPosition {
  float beta;
  int period;
  bool is_stepped;

  template <class Tile, class Values>
  DEVICE void apply(const Tile&, int position, Values& x) const {
    const float periods = is_stepped ? 1 + position / period : larger((position + 1.f) / period, 1.f);
    x.at[0] = 1 + beta * static_cast<float>(outrider::elementary::log(periods));
  }
};
