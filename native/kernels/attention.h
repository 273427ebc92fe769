// Causal attention over paged K and V, or paged latents.
//
// A query's spans are merged in order of position. For a chunk of few rows the spans are separate tasks, merged in a
// second phase; otherwise one task merges them as it goes. Both give the same bits.
#pragma once

#include "kernels/attention_span.h"

namespace outrider::OUTRIDER_ISA {

inline void merge_span(int span, const float* partial, int dim, float* total) {
  if (span == 0) return void(std::memcpy(total, partial, partial_floats(dim) * sizeof(float)));
  const float top = std::max(total[dim], partial[dim]);
  const Floats kept = exponential(splat(total[dim] - top)), added = exponential(splat(partial[dim] - top));
  for_vectors(dim, [&](int i, auto lanes) {
    lanes.store(total + i, multiply_add(lanes.load(partial + i), added, lanes.load(total + i) * kept));
  });
  total[dim] = top;
  total[dim + 1] = total[dim + 1] * kept[0] + partial[dim + 1] * added[0];
}

inline void normalise(const float* total, int dim, float* out) {
  const float inverse = 1 / total[dim + 1];
  for_vectors(dim, [&](int i, auto lanes) { lanes.store(out + i, lanes.load(total + i) * inverse); });
}

// How one chunk's attention is cut into tasks. Per KV head, query i is head i % group of row i / group.
struct ChunkWork {
  ChunkWork(const Attention& attention, const Chunk& rows, int64_t floats_taken)
      : op(attention),
        chunk(rows),
        dim(op.cache.head_dim),
        group(op.q.width / dim / op.cache.heads),
        queries(chunk.rows * group),
        spans(ceil_div(chunk.end(), kSpanTokens)),
        first_float(floats_taken) {
    const int64_t wanted = int64_t{op.cache.heads} * spans * queries * partial_floats(dim);
    split = queries > 0 && queries <= kTileQueries && spans > 1 && first_float + wanted <= op.partial_floats;
    floats = split ? wanted : 0;
    parts = split ? spans : ceil_div(queries, kTileQueries);
  }

  int end_of(int query) const { return chunk.start + query / group + 1; }
  float* in(const Rows& rows, int head, int query) const {
    return rows[chunk.first_row + query / group] +
           (head * group + query % group) * (rows.width / op.cache.heads / group);
  }
  float* saved(int head, int span, int query) const {
    return op.partials + first_float + ((int64_t{head} * spans + span) * queries + query) * partial_floats(dim);
  }

  const Attention& op;
  const Chunk& chunk;
  int dim, group, queries, spans;
  int64_t first_float, floats;  // its part of op.partials
  bool split;
  int parts;  // per KV head: spans if split, else tiles
};

// One phase, with count(work) tasks for each chunk; body(work, task) does one.
template <class Count, class Body>
void share_chunk_work(const Attention& op, const Step& step, Worker& worker, Count count, Body body) {
  const auto visit = [&](int64_t wanted_task) {
    int64_t tasks = 0, floats = 0;
    for (const Chunk& chunk : step.chunks) {
      const ChunkWork work(op, chunk, floats);
      if (wanted_task < tasks + count(work)) return body(work, wanted_task - tasks), tasks;
      tasks += count(work);
      floats += work.floats;
    }
    return tasks;
  };
  if (const int64_t tasks = visit(INT64_MAX)) worker.share(tasks, visit);
}

inline void load_queries(const ChunkWork& work, int head, int first, QueryTile& tile) {
  for (int i = 0; i < tile.size; ++i) std::copy_n(work.in(work.op.q, head, first + i), work.dim, tile.q[i]);
}

inline void load_queries(const ChunkWork& work, int head, int first, LatentTile& tile) {
  const int shared_dim = work.op.cache.shared_dim;
  if (tile.size % kLanes) std::memset(tile.q, 0, (work.dim + shared_dim) * sizeof tile.q[0]);
  for (int i = 0; i < tile.size; ++i) {
    const float *q = work.in(work.op.q, head, first + i), *shared = work.in(work.op.shared_q, head, first + i);
    for (int d = 0; d < work.dim; ++d) tile.q[d][i] = q[d];
    for (int d = 0; d < shared_dim; ++d) tile.q[work.dim + d][i] = shared[d];
  }
}

template <class Page, class Tile>
__attribute__((noinline)) void attend_part(const ChunkWork& work, const Step& step, int head, int part) {
  const int dim = work.dim, first = work.split ? 0 : part * kTileQueries;
  const int32_t* blocks = &step.blocks[work.chunk.first_block];
  Tile tile;
  tile.size = std::min(kTileQueries, work.queries - first);
  for (int i = 0; i < tile.size; ++i) tile.ends[i] = work.end_of(first + i);
  load_queries(work, head, first, tile);
  alignas(64) Partial partials[kTileQueries], totals[kTileQueries];
  const int end_span = work.split ? part + 1 : ceil_div(tile.ends[tile.size - 1], kSpanTokens);
  for (int span = work.split ? part : 0; span < end_span; ++span) {
    attend_span<Page>(work.op, blocks, head, tile, span, partials);
    for (int i = 0; i < tile.size; ++i) {
      if (tile.ends[i] <= span * kSpanTokens) continue;
      if (work.split) std::memcpy(work.saved(head, span, i), partials[i], partial_floats(dim) * sizeof(float));
      else merge_span(span, partials[i], dim, totals[i]);
    }
  }
  if (work.split) return;
  for (int i = 0; i < tile.size; ++i) normalise(totals[i], dim, work.in(work.op.out, head, first + i));
}

inline void execute(const Attention& op, const Step& step, Worker& worker) {
  const int heads = op.cache.heads;
  share_chunk_work(
      op, step, worker, [&](const ChunkWork& work) { return heads * work.parts; },
      [&](const ChunkWork& work, int task) {
        with_kv_type(op.cache.format, [&](auto type) {
          using T = decltype(type);
          if (op.cache.shared_dim) attend_part<LatentPage<T>, LatentTile>(work, step, 0, task);
          else attend_part<KvPage<T>, QueryTile>(work, step, task / work.parts, task % work.parts);
        });
      });
  share_chunk_work(
      op, step, worker, [&](const ChunkWork& work) { return work.split ? heads * work.queries : 0; },
      [&](const ChunkWork& work, int task) {
        const int head = task / work.queries, query = task % work.queries;
        Partial total;
        for (int span = 0; span * kSpanTokens < work.end_of(query); ++span)
          merge_span(span, work.saved(head, span, query), work.dim, total);
        normalise(total, work.dim, work.in(op.out, head, query));
      });
}

}  // namespace outrider::OUTRIDER_ISA
