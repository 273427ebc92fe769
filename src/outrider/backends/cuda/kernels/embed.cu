// The embedding lookups. They read a matrix as a matmul does, so that a tied LM head needs no second copy.
#include "formats.cuh"

constexpr int kThreads = 64;

// Its twin is in instructions/embed.py.
struct Table {
  Pool rows;
  const uint32_t* grid;
  int inputs;
  bool is_rotated;
};

DEVICE void rotate_back(float (&x)[kBlockInputs]) {
  UNROLL
  for (float& value : x) value *= 1.f / kBlockInputs;
  UNROLL
  for (int step = 0; step < kRotationSteps; ++step) {
    const int distance = rotation_distance(step);
    UNROLL
    for (int i = 0; i < kBlockInputs; ++i) {
      const float a = x[i], b = x[i ^ distance];
      if (!(i & distance)) x[i] = a + b, x[i ^ distance] = a - b;
    }
  }
}

// A thread takes a block.
template <class Format>
DEVICE void look_up_row(const Table& table, int row, float* out) {
  const int blocks = ceil_div(table.inputs, kBlockInputs), block = blockIdx.y * kThreads + threadIdx.x;
  if (block >= blocks) return;
  typename Format::Block bits;
  bits.template load<Reading::kOnce>(table.rows.at<uint8_t>(row), blocks, block);
  float x[kBlockInputs];
  if constexpr (Format::kQuantised) {
    const Levels levels = Format::decode(bits, block, table.grid);
    UNROLL
    for (int i = 0; i < kBlockInputs; ++i) {
      const int part = i * Format::kParts / kBlockInputs;
      x[i] = (signed_byte(levels.groups[i / 4], i % 4) - Format::kOffset) * levels.scales[part];
      x[i] -= Format::kMinima ? levels.minima[part] : 0.f;
    }
    if (table.is_rotated) rotate_back(x);
  } else {
    UNROLL
    for (int i = 0; i < kBlockInputs; ++i) x[i] = Format::weight(bits, i);
  }
  UNROLL
  for (int i = 0; i < kBlockInputs; ++i)
    if (block * kBlockInputs + i < table.inputs) out[block * kBlockInputs + i] = x[i];
}

template <class Format>
__global__ void __launch_bounds__(kThreads) embed(Step step, Table table, Rows out, int is_replaceable) {
  const int row = blockIdx.x;
  if (row >= step.rows() || (is_replaceable && step.image_rows[row].has_embedding)) return;
  look_up_row<Format>(table, step.tokens[row], out[row]);
}

// As `NgramEmbed` in native/instructions.h. The grid's third dimension is the heads.
template <class Format>
__global__ void __launch_bounds__(kThreads) ngram_embed(Step step, Table table, Rows earlier, Rows out, int end_token,
                                                        const uint64_t* multipliers, const int* first_rows) {
  const int row = blockIdx.x, head = blockIdx.z, heads_per_length = gridDim.z / earlier.width;
  if (row >= step.rows()) return;
  uint64_t hash = step.tokens[row] * multipliers[0];
  bool has_ended = false;
  for (int back = 0; back <= head / heads_per_length; ++back) {
    const float offset = earlier[row][back];
    has_ended |= !(offset != 0 && fabsf(offset) < 0x1p24f);
    hash ^= (int64_t{end_token} + (has_ended ? 0 : static_cast<int>(offset))) * multipliers[back + 1];
  }
  const int64_t size = first_rows[head + 1] - first_rows[head];
  const int found = first_rows[head] + static_cast<int>((static_cast<int64_t>(hash) % size + size) % size);
  look_up_row<Format>(table, found, out[row] + head * table.inputs);
}
