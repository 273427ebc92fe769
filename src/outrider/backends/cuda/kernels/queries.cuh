// Which queries a block of attention takes, and which keys each of them sees.
#pragma once

#include "kv_page.cuh"
#include "partials.cuh"

// It has its twin in instructions/attention.py, and its fields mean what those of the native `Attention` do.
struct Attention {
  Rows q, shared_q, relative, distances, chosen;
  KvLayer cache;
  Partials partials;
  float scale;
  int first_position, chosen_group, is_bidirectional;

  DEVICE int first_key(int position) const { return max(cache.window_start(position), first_position); }
  DEVICE int keys_ahead(const Step& step, int row) const {
    return is_bidirectional ? step.image_rows[row].keys_ahead : 0;
  }

  // A bit for each key that the row sees, of the block that starts here.
  DEVICE uint32_t visible_keys(const Step& step, int row, int position, int block_start) const {
    const auto bits = [&](int from, int to) {
      const auto below = [&](int key) { return (uint64_t{1} << min(max(key - block_start, 0), kBlockTokens)) - 1; };
      return static_cast<uint32_t>(below(to) & ~below(from));
    };
    const uint32_t earlier = bits(first_key(position), position + 1 + keys_ahead(step, row));
    if (!chosen.data || !earlier || (position + 1) / chosen_group <= chosen.width) return earlier;

    const float* groups = chosen[row];
    const float lowest = block_start / chosen_group, highest = (block_start + kBlockTokens - 1) / chosen_group;
    int at = 0;
    for (int end = chosen.width; at < end;) {
      const int middle = (at + end) / 2;
      if (groups[middle] < lowest) at = middle + 1;
      else end = middle;
    }
    uint32_t keys = bits((position + 1) / chosen_group * chosen_group, position + 1);
    for (; at < chosen.width && groups[at] >= lowest && groups[at] <= highest; ++at)
      keys |= bits(static_cast<int>(groups[at]) * chosen_group, (static_cast<int>(groups[at]) + 1) * chosen_group);
    return keys & earlier;
  }

  DEVICE float distance_bias(int row, int head, int distance) const {
    const int rank = relative.width / partials.heads;
    float bias = 0;
    for (int r = 0; r < rank; ++r) bias = fmaf(relative[row][head * rank + r], distances[r][distance], bias);
    return bias;
  }
};

// Up to kRows rows of one chunk, and up to kHeads of the heads that share a KV head.
//
// The step's rows are cut at every multiple of kRows, and at every chunk. The grid's x counts the tiles of heads. Its y
// counts those multiples and then, if kRows is not 1, the chunks. So no block has to search for its rows.
template <int kHeads, int kRows>
struct QueryTile {
  Chunk chunk;
  int first_row, rows = 0;
  int kv_head, first_head, heads;

  DEVICE QueryTile(const Attention& op, const Step& step, int multiples) {
    const int group = op.partials.heads / op.cache.heads, tiles = ceil_div(group, kHeads);
    const int skipped = blockIdx.x % tiles * kHeads, index = blockIdx.y;
    kv_head = blockIdx.x / tiles, first_head = kv_head * group + skipped, heads = min(kHeads, group - skipped);
    if (kRows == 1 || index < multiples) {
      if ((first_row = index * kRows) >= step.rows()) return;
      chunk = step.chunks[step.chunk_of_row[first_row]];
    } else {
      if (index - multiples >= step.num_chunks()) return;
      chunk = step.chunks[index - multiples];
      if ((first_row = chunk.first_row) % kRows == 0) return;
    }
    rows = min(kRows - first_row % kRows, chunk.first_row + chunk.rows - first_row);
  }

  DEVICE bool has(int query) const { return query / kHeads < rows && query % kHeads < heads; }
  DEVICE int row(int query) const { return first_row + query / kHeads; }
  DEVICE int head(int query) const { return first_head + query % kHeads; }
  DEVICE int position(int query) const { return chunk.start + row(query) - chunk.first_row; }
};
