// An encoder's attention, in which a row sees the keys of its own chunk, the item, and nothing is cached.
//
// A SIMD lane is a query, so every sum runs over dimensions or keys in order, in any tile and at any vector width.
// Keys go in blocks that are fixed by their place in the item. Each has a softmax of its own, and they merge in order.
#pragma once

#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kItemBlockKeys = 96;  // whole tiles of queries, and whole passes of kPassRows
constexpr int kItemTileQueries = 2 * kLanes, kPassRows = 6;

// A word of an operand is one float.
struct FloatOperands {
  static constexpr int kPerWord = 1;
  using Sums = Floats;

  static OUTRIDER_INLINE Floats add(Floats sums, Words a, Words b) { return multiply_add(Floats(a), Floats(b), sums); }
};

// A word is two 16-bit integers, which x86 multiplies at twice the rate. They keep 11 to 13 bits, where q8 keeps 8.
struct ShortOperands {
  static constexpr int kPerWord = 2;
  static constexpr float kValueLevels = 2047, kWeightLevels = 8191;
  static_assert(kItemBlockKeys * kValueLevels * kWeightLevels < 0x1p31f);
  using Sums = Ints;

  template <class Operand>  // only a set with kHasDot2 may look the name up
  static OUTRIDER_INLINE Ints add(Ints sums, Operand a, Operand b) {
    return dot2(sums, a, b);
  }

  static float key_levels(int dim) { return std::min(std::sqrt(0x1p31f / dim) - 2, 32767.f); }

  static OUTRIDER_INLINE Floats word(Floats low, Floats high) {
    return Floats((Words(low + kRounder) & 0xffff) | Words(high + kRounder) << 16);
  }

  // kWeightLevels * 2^x, for x up to 0, to within half a level.
  static OUTRIDER_INLINE Floats weight(Floats x) {
    const Floats bounded = larger(x, splat(-20.f)), shifted = bounded + kRounder, rest = bounded - (shifted - kRounder);
    Floats series = splat(kWeightLevels * 0.00961813f);
    OUTRIDER_UNROLL
    for (const float term : {0.05550411f, 0.24022651f, 0.69314718f, 1.f})
      series = multiply_add(series, rest, splat(kWeightLevels * term));
    return Floats(Words(series) + (Words(shifted) << 23));
  }
};

// The largest magnitude in each lane. It is never zero, and a value that is not finite makes it NaN.
class Extent {
 public:
  OUTRIDER_INLINE void add(Floats x) { bits_ = bits_ > Ints(magnitude(x)) ? bits_ : Ints(magnitude(x)); }
  OUTRIDER_INLINE Floats by_lane() const { return Floats(bits_) + Floats(bits_) * 0.f; }
  OUTRIDER_INLINE float overall() const { return largest_lane(Floats(bits_)) + sum_lanes(Floats(bits_) * 0.f); }

 private:
  Ints bits_ = Ints(splat(1e-15f));  // they have the order of the magnitudes, with NaN last
};

// One KV head's block, packed so that it is read from front to back.
template <class Form>
struct KeyBlock {
  KeyBlock(const ItemAttention& op, const Chunk& chunk, int head, int first)
      : count(std::min(kItemBlockKeys, chunk.rows - first)),
        keys(op.packed + kItemPackedWords * (int64_t{chunk.first_row} * op.k.width +
                                             (int64_t{head} * chunk.rows + first) * op.head_dim)),
        values(keys + count * op.head_dim / Form::kPerWord),
        scales(values + ceil_div(count, Form::kPerWord) * op.head_dim) {}

  int count;
  float* keys;    // [key][word]. Two shorts are dimensions half a head apart
  float* values;  // [word][dimension]. Two shorts are neighbouring keys
  float* scales;  // of shorts: each dimension's of the values, then the keys'
};

inline void pack_block(const Rows& k, const Rows& v, int dim, const KeyBlock<FloatOperands>& block) {
  for (int key = 0; key < block.count; ++key) {
    std::copy_n(k[key], dim, block.keys + key * dim);
    std::copy_n(v[key], dim, block.values + key * dim);
  }
}

inline void pack_block(const Rows& k, const Rows& v, int dim, const KeyBlock<ShortOperands>& block) {
  Extent of_keys;
  for (int key = 0; key < block.count; ++key)
    for_vectors(dim, [&](int i, auto lanes) { of_keys.add(lanes.load(k[key] + i)); });
  block.scales[dim] = of_keys.overall() / ShortOperands::key_levels(dim);
  const float inverse = 1 / block.scales[dim];
  for (int key = 0, half = dim / 2; key < block.count; ++key) {
    for_vectors(half, [&](int i, auto lanes) {
      const Floats low = lanes.load(k[key] + i), high = lanes.load(k[key] + half + i);
      lanes.store(block.keys + key * half + i, ShortOperands::word(low * inverse, high * inverse));
    });
  }
  for_vectors(dim, [&](int i, auto lanes) {
    Extent of_values;
    for (int key = 0; key < block.count; ++key) of_values.add(lanes.load(v[key] + i));
    const Floats scales = of_values.by_lane() / ShortOperands::kValueLevels, inverses = 1.f / scales;
    lanes.store(block.scales + i, scales);
    for (int key = 0; key < block.count; key += 2) {
      const Floats low = lanes.load(v[key] + i), high = key + 1 < block.count ? lanes.load(v[key + 1] + i) : Floats{};
      lanes.store(block.values + key / 2 * dim + i, ShortOperands::word(low * inverses, high * inverses));
    }
  });
}

// out[row] = the sum over the steps of a[row * row_pitch + step * step_pitch] times b[step].
template <class Form, int kVectors>
__attribute__((noinline)) void multiply_lanes(const float* a, int rows, int64_t row_pitch, int64_t step_pitch,
                                              const Floats (*b)[kVectors], int steps, Floats (*out)[kVectors]) {
  const auto pass = [&](int first, auto size) OUTRIDER_LAMBDA {
    constexpr int kRows = decltype(size)::value;
    typename Form::Sums sums[kRows][kVectors] = {};
    const float* words = a + first * row_pitch;
    for (const auto* lanes = b; lanes < b + steps; ++lanes, words += step_pitch) {
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words word = Words{} + read<uint32_t>(words + r * row_pitch);
        OUTRIDER_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Form::add(sums[r][v], word, Words((*lanes)[v]));
      }
    }
    OUTRIDER_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      out[first + i / kVectors][i % kVectors] = __builtin_convertvector(sums[i / kVectors][i % kVectors], Floats);
  };
  int row = 0;
  for (; row + kPassRows <= rows; row += kPassRows) pass(row, Constant<kPassRows>{});
  for (; row + 2 <= rows; row += 2) pass(row, Constant<2>{});
  if (row < rows) pass(row, Constant<1>{});
}

// Consecutive queries of one head, and their softmax over the blocks so far.
template <class Form, int kVectors>
class ItemTile {
  static constexpr bool kIsShort = Form::kPerWord == 2;

 public:
  // Spare lanes repeat the last query.
  ItemTile(const Rows& q, int queries, int dim, float scale) : queries_(queries), dim_(dim) {
    for (int lane = 0; lane < kVectors * kLanes; ++lane) {
      const float* query = q[std::min(lane, queries - 1)];
      for (int d = 0; d < dim; ++d) floats_of(q_[d])[lane] = query[d];
    }
    for (int v = 0; v < kVectors; ++v) {
      scales_[v] = splat(scale), tops_[v] = splat(-kInfinity), sums_[v] = Floats{};
      if constexpr (kIsShort) round_queries(v);
    }
    std::memset(out_, 0, dim * sizeof out_[0]);
  }

  void add(const KeyBlock<Form>& block) {
    Floats scores[kItemBlockKeys][kVectors], products[kMaxHeadDim][kVectors], kept[kVectors], added[kVectors];
    const int keys = block.count, key_words = dim_ / Form::kPerWord, value_words = ceil_div(keys, Form::kPerWord);
    multiply_lanes<Form>(block.keys, keys, key_words, 1, q_, key_words, scores);
    if (keys % Form::kPerWord) std::fill_n(scores[keys], kVectors, splat(-kInfinity));
    weigh(scores, value_words, kIsShort ? block.scales[dim_] : 1.f, kept, added);
    multiply_lanes<Form>(block.values, dim_, 1, dim_, scores, value_words, products);
    for (int d = 0; d < dim_; ++d) {
      OUTRIDER_UNROLL
      for (int v = 0; v < kVectors; ++v)
        out_[d][v] =
            multiply_add(products[d][v], kIsShort ? added[v] * block.scales[d] : added[v], out_[d][v] * kept[v]);
    }
  }

  void finish(const Rows& out) {
    for (int v = 0; v < kVectors; ++v) {
      const Floats inverse = 1.f / sums_[v];
      for (int d = 0; d < dim_; ++d) out_[d][v] *= inverse;
    }
    for (int lane = 0; lane < queries_; ++lane) {
      float* row = out[lane];
      for (int d = 0; d < dim_; ++d) row[d] = floats_of(out_[d])[lane];
    }
  }

 private:
  void round_queries(int v) {
    Extent extent;
    for (int d = 0; d < dim_; ++d) extent.add(q_[d][v]);
    const Floats scales = extent.by_lane() / Form::key_levels(dim_), inverses = 1.f / scales;
    for (int d = 0, half = dim_ / 2; d < half; ++d)
      q_[d][v] = Form::word(q_[d][v] * inverses, q_[half + d][v] * inverses);
    scales_[v] *= scales;
  }

  // Turns the scores into words of weights, and gives the factors of the results so far and of this block's.
  OUTRIDER_INLINE void weigh(Floats (*scores)[kVectors], int words, float key_scale, Floats* kept, Floats* added) {
    Floats tops[kVectors], factors[kVectors], sums[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) tops[v] = scores[0][v], factors[v] = scales_[v] * key_scale;
    for (int key = 1; key < words * Form::kPerWord; ++key) {
      OUTRIDER_UNROLL
      for (int v = 0; v < kVectors; ++v) tops[v] = larger(scores[key][v], tops[v]);
    }
    for (int word = 0; word < words; ++word) {
      OUTRIDER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kIsShort) {
          const auto weight = [&](int key) { return Form::weight((scores[key][v] - tops[v]) * (factors[v] * kLog2E)); };
          scores[word][v] = Form::word(weight(2 * word), weight(2 * word + 1));
          sums[v] = Floats(Form::add(Ints(sums[v]), Words(scores[word][v]), Words{} + 0x00010001));
        } else {
          sums[v] += scores[word][v] = exponential((scores[word][v] - tops[v]) * factors[v]);
        }
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats own_top = tops[v] * factors[v], top = larger(tops_[v], own_top);
      kept[v] = exponential(tops_[v] - top), added[v] = exponential(own_top - top);
      sums_[v] = multiply_add(kIsShort ? to_floats(Ints(sums[v])) : sums[v], added[v], sums_[v] * kept[v]);
      tops_[v] = top;
    }
  }

  static constexpr float kLog2E = 1.44269504f;
  const int queries_, dim_;
  Floats q_[kMaxHeadDim][kVectors], out_[kMaxHeadDim][kVectors];
  Floats scales_[kVectors], tops_[kVectors], sums_[kVectors];
};

// One head of the rows from this one on.
inline Rows head_rows(const Rows& rows, int row, int head, int dim) {
  return {rows[row] + head * dim, rows.stride, dim};
}

template <class Form, int kVectors>
__attribute__((noinline)) void attend_in_item(const ItemAttention& op, const Chunk& chunk, int head, int first,
                                              int queries) {
  const int dim = op.head_dim, row = chunk.first_row + first;
  ItemTile<Form, kVectors> tile(head_rows(op.q, row, head, dim), queries, dim, op.scale);
  for (int start = 0; start < chunk.rows; start += kItemBlockKeys)
    tile.add(KeyBlock<Form>(op, chunk, head / (op.q.width / op.k.width), start));
  tile.finish(head_rows(op.out, row, head, dim));
}

// body(chunk, head, first) for each head of each run of kRun rows of an item. A task has the runs that begin in its
// rows.
template <int kRun, class Body>
void parallel_for_runs(Worker& worker, const Step& step, int heads, Body&& body) {
  const int64_t windows = ceil_div(step.rows, kRun);
  worker.parallel_for(heads * windows, [&](int64_t task) {
    const int start = task % windows * kRun;
    for (int row = start; row < std::min(step.rows, start + kRun); ++row) {
      const Chunk& chunk = step.chunks[step.chunk_of_row[row]];
      if ((row - chunk.first_row) % kRun == 0) body(chunk, static_cast<int>(task / windows), row - chunk.first_row);
    }
  });
}

template <class Form>
void attend_in_items(const ItemAttention& op, const Step& step, Worker& worker) {
  const int dim = op.head_dim;
  parallel_for_runs<kItemBlockKeys>(worker, step, op.k.width / dim, [&](const Chunk& chunk, int head, int first) {
    const int row = chunk.first_row + first;
    pack_block(head_rows(op.k, row, head, dim), head_rows(op.v, row, head, dim), dim,
               KeyBlock<Form>(op, chunk, head, first));
  });
  parallel_for_runs<kItemTileQueries>(worker, step, op.q.width / dim, [&](const Chunk& chunk, int head, int first) {
    const int queries = std::min(kItemTileQueries, chunk.rows - first);
    with_constant<2>(ceil_div(queries, kLanes),
                     [&](auto vectors) { attend_in_item<Form, vectors.value>(op, chunk, head, first, queries); });
  });
}

inline void execute(const ItemAttention& op, const Step& step, Worker& worker) {
  using Quickest = std::conditional_t<kHasDot2, ShortOperands, FloatOperands>;
  if (op.may_round && !step.is_universal && op.head_dim % 2 == 0) attend_in_items<Quickest>(op, step, worker);
  else attend_in_items<FloatOperands>(op, step, worker);
}

}  // namespace outrider::OUTRIDER_ISA
