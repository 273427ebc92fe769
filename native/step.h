// The metadata of one step: a ragged batch of rows.
#pragma once

#include <cstdint>
#include <vector>

namespace outrider {

constexpr int kBlockTokens = 32;
constexpr int kRopeAxes = 3;  // in an image: time, height and width

// Consecutive rows of one sequence.
//
// Its recurrent slot holds the state after `committed` tokens, and the log holds the updates from there up to `start`.
// The step moves the slot on to `commit_to`, and logs its own rows from that position on, so they can be dropped.
struct Chunk {
  int first_row, rows;
  int start;  // the position of the first row
  int slot;
  int committed, commit_to;
  int first_block, num_blocks;  // its part of Step::blocks

  int end() const { return start + rows; }
};

struct Step {
  std::vector<Chunk> chunks;
  std::vector<int32_t> tokens, positions, chunk_of_row;  // per row
  std::vector<int32_t> rope_positions;                   // [row][kRopeAxes]
  std::vector<int32_t> key_ends;         // per row: one past the last key that it sees, if attention is bidirectional
  std::vector<const float*> embeddings;  // per row: its own, or null
  std::vector<int32_t> blocks;           // the chunks' block tables, end to end
  int rows = 0;
  bool is_universal = false;  // whether its arithmetic is that of every processor

  int block_at(const Chunk& chunk, int position) const { return blocks[chunk.first_block + position / kBlockTokens]; }
};

}  // namespace outrider
