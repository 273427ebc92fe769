// Attention of a tile of queries over one span of keys.
//
// A query's arithmetic is the same in any tile: scores sum over the dimensions in order, outputs over the keys in
// order, and keys beyond its position are skipped.
#pragma once

#include "kernels/kv_page.h"
#include "kernels/kv_stream.h"
#include "kernels/softmax.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kTileQueries = 48;
// The queries whose sums fit in registers. A block's keys are only two of the widest vectors.
constexpr int kValueQueries = 6, kScoreQueries = kLanes == 16 ? 12 : 6;
// Not powers of two, which would put all rows in one cache set.
constexpr int kHeadPitch = kMaxHeadDim + 16, kScorePitch = kSpanTokens + 16;

// Queries that share a KV head, ordered by position.
struct QueryTile {
  int size;
  int ends[kTileQueries];  // one past each query's last key
  alignas(64) float q[kTileQueries][kHeadPitch];
};

// The same for a latent cache. Its rows are not transposed, so the queries are: a lane is a query.
struct LatentTile {
  int size;
  int ends[kTileQueries];
  alignas(64) float q[kMaxHeadDim + kMaxSharedDim][kTileQueries];
};

// A softmax over some of the keys, not yet normalised: head_dim outputs, then the top score and the sum of weights.
using Partial = float[kHeadPitch];
constexpr int partial_floats(int head_dim) { return head_dim + 2; }

template <class T>
constexpr int lines_in(int vectors) {
  return ceil_div(vectors * kLanes * sizeof(T), kLineBytes);
}

// sums[r][v] += a[r][i] * b[i][v], for each i from `from` to `to`. For each line of b, `ahead` takes a step.
template <int kRows, int kVectors, int kPitch, class T, class Lanes>
OUTRIDER_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* a, const T* b, int b_pitch, int from,
                                int to, Lanes lanes, Prefetcher& ahead) {
  constexpr int kLines = lines_in<T>(kVectors);
  for (int64_t i = from; i < to; ++i) {
    OUTRIDER_UNROLL
    for (int line = 0; line < kLines; ++line) ahead.step();
    // The shorter side stays in registers while the longer goes by.
    OUTRIDER_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int r = kRows < kVectors ? n % kRows : n / kVectors, v = kRows < kVectors ? n / kRows : n % kVectors;
      sums[r][v] = multiply_add(splat(a[r * kPitch + i]), lanes.load(b + i * b_pitch + v * kLanes), sums[r][v]);
    }
  }
}

// Few rows take more vectors, to keep enough sums in flight.
constexpr int vectors_for(int rows) { return rows <= 3 || kLanes == 16 ? 4 : 2; }

template <int kRows, class T>
void score_block(const float* q, const KvPage<T>& page, int dim, float scale, float* scores, Strands wanted) {
  constexpr int kVectors = std::min(vectors_for(kRows), kBlockTokens / kLanes);
  Prefetcher ahead(wanted, kBlockTokens / (kVectors * kLanes) * dim * lines_in<T>(kVectors));
  for (int token = 0; token < kBlockTokens; token += kVectors * kLanes) {
    Floats sums[kRows][kVectors] = {};
    accumulate<kRows, kVectors, kHeadPitch>(sums, q, page.keys + token, kBlockTokens, 0, dim, Whole{}, ahead);
    OUTRIDER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int first = token + v * kLanes;
      const Floats factor = KvPage<T>::kScaled ? load(page.key_scales + first) * scale : splat(scale);
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) store(scores + r * kScorePitch + first, sums[r][v] * factor);
    }
  }
}

// The scores of a whole tile for a block's first `tokens` rows.
template <class T>
void score_latents(const Attention& op, const LatentTile& tile, const LatentPage<T>& page, int tokens, float* scores,
                   Strands wanted) {
  constexpr int kRows = kLanes == 8 ? 4 : 8, kPitch = kHeadPitch + kMaxSharedDim;
  const int dim = op.cache.head_dim, row_dim = page.value_pitch(op.cache);
  Prefetcher ahead(wanted, ceil_div(tokens, kRows) * row_dim * ceil_div(tile.size * sizeof(float), 64));
  alignas(64) float keys[kRows][kPitch];
  for (int token = 0; token < tokens; token += kRows) {
    for (int r = 0; r < kRows; ++r) {
      const auto widen = [&](int first, int count, const float* scales) {
        const T* from = page.keys + (token + r) * row_dim + first;
        const float scale = page.kScaled ? scales[token + r] : 1.f;
        for_vectors(count, [&](int i, auto lanes) { lanes.store(keys[r] + first + i, lanes.load(from + i) * scale); });
      };
      widen(0, dim, page.value_scales());
      widen(dim, row_dim - dim, page.kScaled ? page.shared_scales() : nullptr);
    }
    const auto score = [&](int first, auto vectors) {
      Floats sums[kRows][vectors.value] = {};
      accumulate<kRows, vectors.value, kPitch>(sums, keys[0], tile.q[0] + first, kTileQueries, 0, row_dim, Whole{},
                                               ahead);
      alignas(64) float spilled[kRows][vectors.value * kLanes];
      OUTRIDER_UNROLL
      for (int i = 0; i < kRows * vectors.value; ++i)
        store(spilled[i / vectors.value] + i % vectors.value * kLanes,
              sums[i / vectors.value][i % vectors.value] * op.scale);
      for (int i = 0; i < vectors.value * kLanes; ++i)
        for (int r = 0; r < kRows; ++r) scores[(first + i) * kScorePitch + token + r] = spilled[r][i];
    };
    for (int first = 0; first < tile.size; first += 2 * kLanes)
      with_constant<2>(ceil_div(tile.size - first, kLanes), [&](auto vectors) { score(first, vectors); });
  }
}

template <int kRows, class T>
void add_values(const float* weights, const T* values, int pitch, int dim, int from, int to, Partial* out,
                Strands wanted) {
  constexpr int kStrip = vectors_for(kRows);
  Prefetcher ahead(wanted, ceil_div(dim, kStrip * kLanes) * (to - from) * lines_in<T>(kStrip));
  for_strips<kStrip>(dim, [&](int first, auto vectors, auto lanes) OUTRIDER_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Floats sums[kRows][kVectors];
    OUTRIDER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = lanes.load(out[r] + first + v * kLanes);
    }
    accumulate<kRows, kVectors, kScorePitch>(sums, weights, values + first, pitch, from, to, lanes, ahead);
    OUTRIDER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) lanes.store(out[r] + first + v * kLanes, sums[r][v]);
    }
  });
}

// Turns `count` scores into weights, and starts their partial result.
inline void weigh_scores(float* scores, int count, int dim, float* partial) {
  const int padded = ceil_div(count, kLanes) * kLanes;
  std::fill(scores + count, scores + padded, -kInfinity);
  const auto [top, sum] = exponentiate(scores, padded);
  std::memset(partial, 0, dim * sizeof(float));
  partial[dim] = top;
  partial[dim + 1] = sum;
}

// Fills out[i] for each query that reaches into the span.
template <class Page, class Tile>
void attend_span(const Attention& op, const int32_t* blocks, int head, const Tile& tile, int span, KvStream& stream,
                 Partial* out) {
  const int dim = op.cache.head_dim, span_start = span * kSpanTokens, tile_end = tile.ends[tile.size - 1];
  const int span_end = std::min(span_start + kSpanTokens, tile_end);
  const int pitch = Page::value_pitch(op.cache);
  const auto page_at = [&](int position) { return Page(op.cache, blocks[position / kBlockTokens], head); };
  // body(first query, count, memory to fetch meanwhile) over the queries that see this position.
  const auto for_queries = [&](int position, auto most, auto body) {
    int first = 0;
    while (tile.ends[first] <= position) ++first;
    const Strands wanted = stream.take();
    for (int pass = 0, passes = ceil_div(tile.size - first, most.value); pass < passes; ++pass) {
      const int count = ceil_div(tile.size - first, passes - pass);
      with_constant<most.value>(count, [&](auto rows) { body(first, rows, wanted.part(pass, passes)); });
      first += count;
    }
  };

  alignas(64) float scores[kTileQueries][kScorePitch];
  for (int start = span_start; start < span_end; start += kBlockTokens) {
    const Page page = page_at(start);
    stream.reach((start - span_start) / kBlockTokens);
    if constexpr (std::is_same_v<Tile, LatentTile>) {
      const int tokens = std::min(span_end - start, kBlockTokens);
      score_latents(op, tile, page, tokens, scores[0] + start - span_start, stream.take());
    } else {
      for_queries(start, Constant<kScoreQueries>{}, [&](int first, auto rows, Strands wanted) {
        score_block<rows.value>(tile.q[first], page, dim, op.scale, scores[first] + start - span_start, wanted);
      });
    }
  }

  for (int i = 0; i < tile.size; ++i) {
    if (tile.ends[i] <= span_start) continue;
    if (span == 0) std::fill_n(scores[i], op.first_position, -kInfinity);
    weigh_scores(scores[i], std::min(tile.ends[i], span_end) - span_start, dim, out[i]);
  }

  for (int start = span_start; start < span_end; start += kBlockTokens) {
    const Page page = page_at(start);
    const auto keys_of = [&](int query) { return std::min(tile.ends[query] - start, kBlockTokens); };
    const auto weights_of = [&](int query) { return scores[query] + start - span_start; };
    for_queries(start, Constant<kValueQueries>{}, [&](int first, auto rows, Strands wanted) {
      if constexpr (Page::kScaled) {
        for (int i = first; i < first + rows.value; ++i)
          for (int t = 0; t < keys_of(i); t += kLanes)
            store(weights_of(i) + t, load(weights_of(i) + t) * load(page.value_scales() + t));
      }
      const int skipped = start == 0 ? op.first_position : 0, common = keys_of(first);
      add_values<rows.value>(weights_of(first), page.values, pitch, dim, skipped, common, out + first, wanted);
      for (int i = first + 1; i < first + rows.value; ++i)
        if (keys_of(i) > common)
          add_values<1>(weights_of(i), page.values, pitch, dim, common, keys_of(i), out + i, {wanted.from});
    });
  }
}

}  // namespace outrider::OUTRIDER_ISA
