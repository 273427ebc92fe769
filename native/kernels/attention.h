// Causal attention over paged K and V, or paged latents.
//
// A query's spans are merged in order of position. For a chunk of few rows the spans are separate tasks, merged in a
// second phase; otherwise one task merges them as it goes. Both give the same bits.
#pragma once

#include <numeric>

#include "kernels/attention_span.h"

namespace outrider::OUTRIDER_ISA {

inline void merge_span(bool is_first, const float* partial, int dim, float* total) {
  if (is_first) return void(std::memcpy(total, partial, partial_floats(dim) * sizeof(float)));
  const float top = std::max(total[dim], partial[dim]);
  const Floats kept = exponential(splat(total[dim] - top)), added = exponential(splat(partial[dim] - top));
  for_vectors(dim, [&](int i, auto lanes) {
    lanes.store(total + i, multiply_add(lanes.load(partial + i), added, lanes.load(total + i) * kept));
  });
  total[dim] = top;
  total[dim + 1] = total[dim + 1] * kept[0] + partial[dim + 1] * added[0];
}

// A sink is the softmax's last term.
inline void normalise(const float* total, int dim, const float* sink, float* out) {
  float inverse = 1 / total[dim + 1];
  if (sink) {
    const float top = std::max(total[dim], *sink), kept = exponential(splat(total[dim] - top))[0];
    inverse = kept / (total[dim + 1] * kept + exponential(splat(*sink - top))[0]);
  }
  for_vectors(dim, [&](int i, auto lanes) { lanes.store(out + i, lanes.load(total + i) * inverse); });
}

constexpr int kLongRunBytes = 48 << 10;  // memory gives little more in longer runs, and two spans must fit in L2

inline int first_span_of(const Attention& op, const Chunk& chunk) {
  return window_start(op.cache, chunk.start) / kSpanTokens;
}

// How a step's tasks are sized, given how many there would be.
struct TaskSizes {
  int most_heads = 1;   // several KV heads in a task make longer runs of memory, if each thread has enough tasks
  int least_tiles = 1;  // for a KV head's queries, so that few heads can still be shared evenly

  TaskSizes(const Attention& op, const Step& step, int threads) {
    int64_t spans = 0;
    for (const Chunk& chunk : step.chunks) spans += ceil_div(chunk.end(), kSpanTokens) - first_span_of(op, chunk);
    const int64_t heads = op.cache.heads;
    if (spans >= 6 * threads) most_heads = std::clamp<int64_t>(kLongRunBytes / page_bytes(op.cache), 1, heads);
    else if (spans * heads < 3 * threads && !op.cache.shared_dim)
      least_tiles = threads / std::gcd<int64_t, int64_t>(heads * step.chunks.size(), threads);
  }
};

constexpr int kLeastTileQueries = 6;  // with fewer, reading K and V again costs more than sharing saves

// How one chunk's attention is cut into tasks. Per KV head, query i is head i % group of row i / group.
struct ChunkWork {
  ChunkWork(const Attention& attention, const Step& step, const Chunk& rows, TaskSizes sizes, int64_t floats_taken)
      : op(attention),
        chunk(rows),
        key_ends(op.is_bidirectional ? step.key_ends.data() : nullptr),
        dim(op.cache.head_dim),
        group(op.q.width / dim / op.cache.heads),
        queries(chunk.rows * group),
        first_span(first_span_of(op, chunk)),
        spans(ceil_div(chunk.end(), kSpanTokens) - first_span),
        heads(std::clamp(kTileQueries / std::max(queries, 1), 1, sizes.most_heads)),
        first_float(floats_taken) {
    const int64_t wanted = int64_t{op.cache.heads} * spans * queries * partial_floats(dim);
    split = queries > 0 && queries <= kTileQueries && spans > 1 && first_float + wanted <= op.partial_floats;
    floats = split ? wanted : 0;
    tile_queries = kTileQueries;
    if (queries <= kTileQueries) tile_queries = std::max<int>(ceil_div(queries, sizes.least_tiles), kLeastTileQueries);
    tile_tasks = split ? spans : 1;
    parts = ceil_div(queries, tile_queries) * tile_tasks;
  }

  int row_of(int query) const { return chunk.first_row + query / group; }
  int position_of(int query) const { return chunk.start + query / group; }
  int start_of(int query) const { return std::max(window_start(op.cache, position_of(query)), op.first_position); }
  int end_of(int query) const { return key_ends ? key_ends[row_of(query)] : position_of(query) + 1; }
  float* in(const Rows& rows, int head, int query) const {
    return rows[row_of(query)] + (head * group + query % group) * (rows.width / op.cache.heads / group);
  }
  float* saved(int head, int span, int query) const {
    return op.partials + first_float +
           ((int64_t{head} * spans + span - first_span) * queries + query) * partial_floats(dim);
  }
  void finish(const float* total, int head, int query) const {
    normalise(total, dim, op.sinks.data ? in(op.sinks, head, query) : nullptr, in(op.out, head, query));
  }

  const Attention& op;
  const Chunk& chunk;
  const int32_t* key_ends;
  int dim, group, queries, first_span, spans;
  int heads;                    // KV heads in a task
  int64_t first_float, floats;  // its part of op.partials
  bool split;
  int tile_queries, tile_tasks;
  int parts;  // the tasks of a KV head
};

// One task: a tile of queries for each of some KV heads, over one span if the chunk is split, or else over all.
struct AttentionTask {
  AttentionTask(const Step& step, const ChunkWork& chunk_work, int task)
      : work(chunk_work),
        blocks(work.op.cache, step, work.chunk),
        first_head(task / work.parts * work.heads),
        heads(std::min(work.heads, work.op.cache.heads - first_head)),
        first_query(task % work.parts / work.tile_tasks * work.tile_queries),
        queries(std::min(work.tile_queries, work.queries - first_query)),
        start(work.start_of(first_query)),
        end(work.end_of(first_query + queries - 1)),
        first_span(work.split ? work.first_span + task % work.spans : start / kSpanTokens),
        end_span(work.split ? first_span + 1 : ceil_div(end, kSpanTokens)),
        is_universal(step.is_universal) {}

  SpanPages pages(int span) const {
    SpanPages found;
    found.first_head = first_head, found.heads = heads;
    const int first = std::max(span * kSpanTokens, start / kBlockTokens * kBlockTokens);
    for (int at = first; at < std::min(end, (span + 1) * kSpanTokens); at += kBlockTokens) {
      if (work.op.chosen.data && !is_chosen(at)) continue;
      found.blocks[found.num_blocks] = blocks[at / kBlockTokens];
      found.starts[found.num_blocks++] = at;
    }
    return found;
  }

  // Whether any of its rows has chosen a key of this block. In the others, every weight would be zero.
  bool is_chosen(int block_start) const {
    for (int row = work.row_of(first_query), position = work.end_of(first_query) - 1; position < end; ++row, ++position)
      if (chosen_keys(work.op, row, position, block_start)) return true;
    return false;
  }

  const ChunkWork& work;
  BlockTable blocks;
  int first_head, heads, first_query, queries, start, end, first_span, end_span;
  bool is_universal;
};

// The tasks of one phase, count(work) for each chunk. A search goes on from the last, as a thread's tasks mostly do.
template <class Count>
class ChunkTasks {
 public:
  ChunkTasks(const Attention& op, const Step& step, TaskSizes sizes, Count count)
      : op_(op), step_(step), sizes_(sizes), count_(count) {}

  int64_t size() {
    visit(INT64_MAX, [](const ChunkWork&, int) {});
    return first_task_;
  }

  // body(work, the task's number within it)
  template <class Body>
  void visit(int64_t task, Body&& body) {
    if (task < first_task_) chunk_ = first_task_ = first_float_ = 0;
    for (; chunk_ < step_.chunks.size(); ++chunk_) {
      const ChunkWork work(op_, step_, step_.chunks[chunk_], sizes_, first_float_);
      if (task < first_task_ + count_(work)) return body(work, task - first_task_);
      first_task_ += count_(work);
      first_float_ += work.floats;
    }
  }

 private:
  const Attention& op_;
  const Step& step_;
  TaskSizes sizes_;
  Count count_;
  size_t chunk_ = 0;
  int64_t first_task_ = 0, first_float_ = 0;
};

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

// `then` is what the thread expects to read after this task.
template <class Page, class Tile>
__attribute__((noinline)) void attend(const ChunkWork& work, const AttentionTask& task, const SpanPages& then,
                                      KvStream& stream) {
  const int dim = work.dim, first = task.first_query;
  Tile tile;
  tile.size = task.queries, tile.is_universal = task.is_universal;
  for (int i = 0; i < tile.size; ++i) {
    tile.starts[i] = work.start_of(first + i), tile.ends[i] = work.end_of(first + i);
    tile.rows[i] = work.row_of(first + i), tile.heads[i] = (first + i) % work.group;
  }
  alignas(64) Partial partials[kTileQueries], totals[kTileQueries];
  SpanPages next = task.pages(task.first_span);
  for (int span = task.first_span; span < task.end_span; ++span) {
    const SpanPages pages = std::exchange(next, span + 1 < task.end_span ? task.pages(span + 1) : then);
    stream.begin(pages, next);
    for (int h = 0; h < task.heads; ++h) {
      const int head = task.first_head + h;
      if (span == task.first_span || task.heads > 1) load_queries(work, head, first, tile);
      attend_span<Page>(work.op, pages, head, tile, span, stream, partials);
      for (int i = 0; i < tile.size; ++i) {
        if (!tile.reaches(i, span)) continue;
        if (work.split) std::copy_n(partials[i], partial_floats(dim), work.saved(head, span, first + i));
        else merge_span(span == tile.starts[i] / kSpanTokens, partials[i], dim, totals[h * tile.size + i]);
      }
    }
  }
  for (int i = 0; i < task.heads * tile.size && !work.split; ++i)
    work.finish(totals[i], task.first_head + i / tile.size, first + i % tile.size);
}

inline void execute(const Attention& op, const Step& step, Worker& worker) {
  const int heads = op.cache.heads;
  const TaskSizes sizes(op, step, worker.num_threads());
  ChunkTasks tasks(op, step, sizes, [&](const ChunkWork& work) { return ceil_div(heads, work.heads) * work.parts; });
  KvStream stream(op.cache);
  worker.parallel_for(tasks.size(), [&](int64_t number) {
    tasks.visit(number, [&](const ChunkWork& work, int index) {
      const AttentionTask task(step, work, index);
      SpanPages then;
      if (worker.expects_next()) {
        tasks.visit(number + 1, [&](const ChunkWork& next_work, int next_index) {
          const AttentionTask next(step, next_work, next_index);
          then = next.pages(next.first_span);
        });
      }
      with_kv_type(op.cache.format, [&](auto type) {
        using T = decltype(type);
        if (op.cache.shared_dim) attend<LatentPage<T>, LatentTile>(work, task, then, stream);
        else attend<KvPage<T>, QueryTile>(work, task, then, stream);
      });
    });
  });

  ChunkTasks merges(op, step, sizes, [&](const ChunkWork& work) { return work.split ? heads * work.queries : 0; });
  worker.parallel_for(merges.size(), [&](int64_t number) {
    merges.visit(number, [&](const ChunkWork& work, int index) {
      const int head = index / work.queries, query = index % work.queries;
      Partial total;
      const int first_span = work.start_of(query) / kSpanTokens;
      for (int span = first_span; span * kSpanTokens < work.end_of(query); ++span)
        merge_span(span == first_span, work.saved(head, span, query), work.dim, total);
      work.finish(total, head, query);
    });
  });
}

}  // namespace outrider::OUTRIDER_ISA
