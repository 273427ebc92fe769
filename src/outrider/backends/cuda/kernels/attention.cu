// Causal attention over paged K and V, or paged latents, with the bits of native/kernels/attention_span.h.
//
// A block takes a tile of queries over a span of keys at a time. The span's slices stream through a ring of buffers,
// several ahead, so the values arrive while the keys are still being scored. The result is a partial softmax.
#include "page_slices.cuh"
#include "queries.cuh"

constexpr int kThreads = kSpanTokens;  // a warp for each page
constexpr float kHidden = -1;          // the weight of a key that is skipped, whose value may be anything

template <class Slices, int kHeads, int kQueries, int kBuffers>
struct Attender {
  using T = typename Slices::T;
  using Tile = QueryTile<kHeads, kQueries / kHeads>;
  static constexpr int kDim = Slices::kDim, kKeyDim = Slices::kKeyDim;

  // A team of threads takes kEach queries. Each of them scores kTeams tokens, and then sums kColumns of the outputs.
  static constexpr int kEach = kQueries < 8 ? kQueries : 8, kTeams = kQueries / kEach, kTeamThreads = kThreads / kTeams;
  static constexpr int kColumns = kDim <= kTeamThreads ? 1 : kDim <= 2 * kTeamThreads ? 2 : 4;
  static constexpr int kKeySlices = ceil_div(kKeyDim, Slices::kSliceDims);
  static constexpr int kSlices = kKeySlices + kSpanTokens / Slices::kSliceTokens;
  static_assert(kDim <= kColumns * kTeamThreads && Slices::kSliceTokens * Slices::kRowBytes <= Slices::kBufferBytes);

  // The dynamic shared memory, whose size instructions/attention.py works out too.
  struct Arrays {
    uint8_t buffers[kBuffers][Slices::kBufferBytes];
    float q[kQueries][ceil_div(kKeyDim, 4) * 4];
    float scores[kQueries][kSpanTokens];  // and then the weights
    float scales[2][kSpanTokens];
  };

  struct Notes {
    const uint8_t* pages[kSpanPages];  // null, if no query sees any of its keys
    bool is_whole[kSpanPages];         // every query sees all its keys
    uint32_t visible[kQueries][kSpanPages];
    RunningSoftmax softmaxes[kQueries];
    RunningSoftmax::Factors factors[kQueries];  // that merge this span
  };

  using Outputs = float[kEach][kColumns];

  const Attention& op;
  const Step& step;
  const Tile& tile;
  Arrays& arrays;
  Notes& notes;

  DEVICE static int member() { return threadIdx.x % kTeamThreads; }
  DEVICE static int first_query() { return threadIdx.x / kTeamThreads * kEach; }
  DEVICE bool has_queries() const { return first_query() < tile.rows * kHeads; }

  DEVICE void copy_queries() const {
    for (int query = warp_index(); query < kQueries; query += kThreads / kWarp) {
      if (!tile.has(query)) continue;
      const float* q = op.q[tile.row(query)] + tile.head(query) * kDim;
      const float* shared_q = op.shared_q[tile.row(query)] + tile.head(query) * (kKeyDim - kDim);
      for (int dim = lane_index(); dim < kKeyDim; dim += kWarp)
        copy_async<4>(&arrays.q[query][dim], dim < kDim ? q + dim : shared_q + (dim - kDim));
    }
  }

  // Returns whether there is any.
  DEVICE bool find_pages(int span) const {
    const int block = span * kSpanPages + warp_index(), query = lane_index();
    const bool is_real = query < kQueries && tile.has(query);
    const uint32_t keys =
        is_real ? op.visible_keys(step, tile.row(query), tile.position(query), block * kBlockTokens) : 0;
    const bool is_seen = __any_sync(~0u, keys != 0), is_whole = __all_sync(~0u, !is_real || keys == ~0u);
    const uint8_t* page = is_seen ? BlockTable{op.cache, step.blocks, tile.chunk}.page(block, tile.kv_head) : nullptr;
    __syncthreads();  // the last span is done with
    if (query < kQueries) notes.visible[query][warp_index()] = keys;
    if (query == 0) notes.pages[warp_index()] = page, notes.is_whole[warp_index()] = is_whole;
    if (kIsScaled<T> && page) {
      const float* scales = reinterpret_cast<const float*>(page + Slices::kScalesAt) + lane_index();
      for (int i = 0; i < 2; ++i) copy_async<4>(&arrays.scales[i][threadIdx.x], scales + i * kBlockTokens);
    }
    __syncthreads();
    bool has_any = false;
    UNROLL
    for (int i = 0; i < kSpanPages; ++i) has_any |= notes.pages[i] != nullptr;
    return has_any;
  }

  DEVICE void copy_slice(int slice) const {
    constexpr int kValueBytes = Slices::kSliceTokens * Slices::kRowBytes;
    uint8_t* buffer = arrays.buffers[slice % kBuffers];
    if (slice < kKeySlices) {
      if (const uint8_t* page = notes.pages[warp_index()]) Slices::copy_keys(buffer, page, slice * Slices::kSliceDims);
    } else if (const int token = (slice - kKeySlices) * Slices::kSliceTokens; slice < kSlices) {
      if (const uint8_t* page = notes.pages[token / kBlockTokens]) {
        const uint8_t* from = page + Slices::kValuesAt + token % kBlockTokens * Slices::kRowBytes;
        UNROLL
        for (int i = 0; i < kValueBytes; i += 16 * kThreads)
          if (const int at = i + 16 * threadIdx.x; at < kValueBytes) copy_async<16>(buffer + at, from + at);
      }
    }
    commit_copies();
  }

  // Waits for a slice, and has the buffer of the one before it filled again.
  DEVICE const uint8_t* take_slice(int slice) const {
    wait_for_copies<kBuffers - 2>();
    __syncthreads();
    copy_slice(slice + kBuffers - 1);
    return arrays.buffers[slice % kBuffers];
  }

  DEVICE void score() const {
    float sums[kEach][kTeams] = {};
    NO_UNROLL
    for (int slice = 0; slice < kKeySlices; ++slice) {
      const uint8_t* buffer = take_slice(slice);
      const int first = slice * Slices::kSliceDims, dims = Slices::dims_in_slice(first);
      if (!has_queries()) continue;
      UNROLL
      for (int dim = 0; dim < Slices::kSliceDims; dim += 4) {
        if (dim >= dims) break;
        float keys[4][kTeams], q[4];
        Slices::read_keys(buffer, member(), first, dim, arrays.scales, keys);
        UNROLL
        for (int j = 0; j < kEach; ++j) {
          read_widened<16>(&arrays.q[first_query() + j][first + dim], q);
          UNROLL
          for (int n = 0; n < 4 * kTeams; ++n)
            if (const int i = n / kTeams, t = n % kTeams; kKeyDim % 4 == 0 || dim + i < dims)
              sums[j][t] = fmaf(q[i], keys[i][t], sums[j][t]);
        }
      }
    }
    UNROLL
    for (int t = 0; t < kTeams; ++t) {
      const int token = Slices::template token_of<kTeams>(member(), t);
      const float factor = Slices::score_factor(op.scale, arrays.scales, token);
      UNROLL
      for (int j = 0; j < kEach; ++j) arrays.scores[first_query() + j][token] = sums[j][t] * factor;
    }
    __syncthreads();
  }

  // Half a warp turns a query's scores into weights. Its lanes are those of the CPU's sum.
  DEVICE void weigh(int span) const {
    constexpr int kTerms = kSpanTokens / kLanes;
    NO_UNROLL
    for (int pair = 2 * warp_index(); pair < tile.rows * kHeads; pair += kThreads / kLanes) {
      const int query = pair + lane_index() / kLanes, lane = lane_index() % kLanes;
      const bool is_real = query < kQueries && tile.has(query);
      const auto sees = [&](int i) { return is_real && notes.visible[query][i / 2] >> (i % 2 * kLanes + lane) & 1; };
      if (op.relative.data) {
        NO_UNROLL
        for (int i = 0; i < kTerms; ++i) {
          const int token = i * kLanes + lane, distance = tile.position(query) - span * kSpanTokens - token;
          if (sees(i) && distance < op.distances.width)
            arrays.scores[query][token] += op.distance_bias(tile.row(query), tile.head(query), distance);
        }
      }
      float scores[kTerms], top = -infinity(), sum = 0;
      uint32_t seen = 0;
      UNROLL
      for (int i = 0; i < kTerms; ++i) {
        seen |= sees(i) << i;
        scores[i] = seen >> i & 1 ? arrays.scores[query][i * kLanes + lane] : -infinity();
        top = larger(scores[i], top);
      }
      top = largest_lane(top);
      UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const int token = i * kLanes + lane;
        float weight = exponential(scores[i] - top);
        sum += seen >> i & 1 ? weight : 0.f;
        if (kIsScaled<T>) weight *= arrays.scales[Slices::kValueScales][token];
        if (is_real) arrays.scores[query][token] = seen >> i & 1 ? weight : kHidden;
      }
      sum = sum_lanes(sum);
      if (is_real && lane == 0) notes.factors[query] = notes.softmaxes[query].add(top, sum);
    }
  }

  template <bool kIsWhole>
  DEVICE void add_four_values(const T* rows, int token, Outputs& sums) const {
    float values[4][kColumns], weights[4];
    UNROLL
    for (int t = 0; t < 4; ++t) read_widened<Slices::kRowBytes>(rows + t * kKeyDim + member() * kColumns, values[t]);
    UNROLL
    for (int j = 0; j < kEach; ++j) {
      read_widened<16>(&arrays.scores[first_query() + j][token], weights);
      UNROLL
      for (int n = 0; n < 4 * kColumns; ++n)
        if (const int t = n / kColumns, c = n % kColumns; kIsWhole || weights[t] != kHidden)
          sums[j][c] = fmaf(weights[t], values[t][c], sums[j][c]);
    }
  }

  DEVICE void add_values(Outputs& totals) const {
    constexpr int kTokens = Slices::kSliceTokens;
    Outputs sums = {};
    NO_UNROLL
    for (int first = 0; first < kSpanTokens; first += kTokens) {
      const T* rows = reinterpret_cast<const T*>(take_slice(kKeySlices + first / kTokens));
      if (!has_queries() || member() * kColumns >= kDim || !notes.pages[first / kBlockTokens]) continue;
      if (notes.is_whole[first / kBlockTokens]) {
        UNROLL
        for (int t = 0; t < kTokens; t += 4) add_four_values<true>(rows + t * kKeyDim, first + t, sums);
      } else {
        NO_UNROLL
        for (int t = 0; t < kTokens; t += 4) add_four_values<false>(rows + t * kKeyDim, first + t, sums);
      }
    }
    each_output([&](int query, int j, int c) { totals[j][c] = notes.factors[query].merge(totals[j][c], sums[j][c]); });
  }

  template <class Body>
  DEVICE void each_output(Body body) const {
    UNROLL
    for (int j = 0; j < kEach; ++j) {
      if (!tile.has(first_query() + j)) continue;
      UNROLL
      for (int c = 0; c < kColumns; ++c)
        if (member() * kColumns + c < kDim) body(first_query() + j, j, c);
    }
  }

  // Merges these spans into one partial.
  DEVICE void attend(int first_span, int end_span, int part) const {
    const int own = threadIdx.x;
    Outputs totals;
    UNROLL
    for (int n = 0; n < kEach * kColumns; ++n) totals[n / kColumns][n % kColumns] = kEmptyTotal;
    if (own < kQueries) notes.softmaxes[own] = RunningSoftmax::empty();
    NO_UNROLL
    for (int span = first_span; span < end_span; ++span) {
      if (!find_pages(span)) continue;
      NO_UNROLL
      for (int slice = 0; slice < kBuffers - 1; ++slice) copy_slice(slice);
      score();
      weigh(span);
      add_values(totals);
    }
    const auto partial = [&](int query) { return op.partials.at(tile.row(query), tile.head(query), part); };
    each_output([&](int query, int j, int c) { partial(query)[member() * kColumns + c] = totals[j][c]; });
    if (own < kQueries && tile.has(own))
      partial(own)[kDim] = notes.softmaxes[own].top, partial(own)[kDim + 1] = notes.softmaxes[own].sum;
  }
};

// On one multiprocessor. Two hide each other's waits, but leave a thread only 128 registers, which are too
// few for latents or floats.
template <class Slices, int kQueries>
constexpr int kBlocksAtOnce =
    kQueries <= 4 && Slices::kKeyDim == Slices::kDim && !kIsSame<typename Slices::T, float> ? 2 : 1;

// The blocks along z share a tile's spans, one to a partial. Spans must be merged in order, so if there are more than
// there is room for, it is the first partial that takes the rest.
template <class Slices, int kHeads, int kQueries, int kBuffers>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Slices, kQueries>)
    attention(Step step, const __grid_constant__ Attention op, int multiples) {
  using Block = Attender<Slices, kHeads, kQueries, kBuffers>;
  __shared__ typename Block::Notes notes;
  const typename Block::Tile tile(op, step, multiples);
  if (tile.rows == 0) return;
  const int first_span = op.first_key(tile.position(0)) / kSpanTokens;
  const int end_span =
      (tile.position(0) + tile.rows - 1 + op.keys_ahead(step, tile.first_row + tile.rows - 1)) / kSpanTokens + 1;
  const int parts = min(end_span - first_span, op.partials.capacity);
  if (blockIdx.z >= parts) return;
  if (blockIdx.x == 0 && blockIdx.z == 0 && threadIdx.x < tile.rows)
    op.partials.counts[tile.first_row + threadIdx.x] = parts;

  const Block block{op, step, tile, *dynamic_shared<typename Block::Arrays>(), notes};
  block.copy_queries();
  NO_UNROLL
  for (int part = blockIdx.z; part < parts; part += gridDim.z) {
    const int end = end_span - (parts - 1 - part);
    block.attend(part ? end - 1 : first_span, end, part);
  }
  commit_copies(), wait_for_copies<0>();  // the queries, if they have seen no key
}
