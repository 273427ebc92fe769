// The binding of Program, and the reading of a step's chunks from Python.
#include <algorithm>

#include "bound_program.h"

namespace outrider {

static int append(std::vector<int32_t>& to, nb::handle numbers) {
  const size_t before = to.size();
  for (const nb::handle number : numbers) to.push_back(nb::cast<int32_t>(number));
  return static_cast<int>(to.size() - before);
}

void BoundProgram::run_chunks(const nb::iterable& chunks, int rows, size_t first, size_t end) {
  require(!running_, "the program is running");
  for (auto* list :
       {&step_.tokens, &step_.positions, &step_.chunk_of_row, &step_.blocks, &step_.rope_positions, &step_.key_ends})
    list->clear();
  step_.chunks.clear(), step_.embeddings.clear();
  std::vector<FloatRows> embeddings;  // held while the step points into them
  for (const nb::handle fields : chunks) read_chunk(fields, embeddings);
  step_.rows = step_.chunks.empty() ? rows : static_cast<int>(step_.tokens.size());
  running_ = true;
  const struct Finally {
    bool& running;
    ~Finally() { running = false; }
  } finally{running_};
  nb::gil_scoped_release release;
  run(step_, first, end);
}

void BoundProgram::read_chunk(nb::handle fields, std::vector<FloatRows>& embeddings) {
  Chunk chunk;
  chunk.first_row = static_cast<int>(step_.tokens.size());
  chunk.rows = append(step_.tokens, fields[0]);
  chunk.start = nb::cast<int>(fields[1]);
  chunk.slot = nb::cast<int>(fields[2]);
  chunk.first_block = static_cast<int>(step_.blocks.size());
  chunk.num_blocks = append(step_.blocks, fields[3]);
  chunk.committed = nb::cast<int>(fields[4]);
  chunk.commit_to = nb::cast<int>(fields[5]);
  require(chunk.start >= 0 && chunk.start <= kMaxPosition - chunk.rows, "a position is out of range");
  for (int position = chunk.start; position < chunk.end(); ++position) {
    step_.positions.push_back(position), step_.key_ends.push_back(position + 1);
    step_.rope_positions.insert(step_.rope_positions.end(), kRopeAxes, position);
  }
  step_.embeddings.resize(step_.tokens.size());
  if (nb::len(fields) > 6) {
    for (const nb::handle run : fields[6]) embeddings.push_back(read_embeddings(chunk, run));
    if (!fields[7].is_none()) read_rope_positions(chunk, nb::cast<IntRows>(fields[7], false));
    for (const nb::handle range : fields[8]) read_bidirectional(chunk, range);
  }
  step_.chunk_of_row.resize(step_.tokens.size(), static_cast<int>(step_.chunks.size()));
  step_.chunks.push_back(chunk);
}

FloatRows BoundProgram::read_embeddings(const Chunk& chunk, nb::handle run) {
  const int first = nb::cast<int>(run[0]);
  const auto array = nb::cast<FloatRows>(run[1], false);
  const Rows rows = to_rows(array);
  const int64_t count = array.shape(0);
  require(first >= 0 && first + count <= chunk.rows, "embeddings lie outside their chunk");
  require(embedding_width == 0 || rows.width == embedding_width, "embeddings have the wrong width");
  for (int row = 0; row < count; ++row) step_.embeddings[chunk.first_row + first + row] = rows[row];
  return array;
}

void BoundProgram::read_rope_positions(const Chunk& chunk, const IntRows& positions) {
  require(static_cast<int64_t>(positions.shape(0)) == chunk.rows && positions.shape(1) == kRopeAxes,
          "positions do not match their chunk");
  for (int i = 0; i < chunk.rows * kRopeAxes; ++i) {
    const int position = positions(i / kRopeAxes, i % kRopeAxes);
    require(position >= 0 && position <= kMaxPosition, "a position is out of range");
    step_.rope_positions[chunk.first_row * kRopeAxes + i] = position;
  }
}

// Taking the largest keeps the ends in order, however the ranges overlap.
void BoundProgram::read_bidirectional(const Chunk& chunk, nb::handle range) {
  const int start = nb::cast<int>(range.attr("start")), stop = nb::cast<int>(range.attr("stop"));
  require(stop <= chunk.end(), "bidirectional rows must end within their chunk");
  for (int position = std::max(start, chunk.start); position < stop; ++position) {
    int32_t& end = step_.key_ends[chunk.first_row + position - chunk.start];
    end = std::max(end, stop);
  }
}

void bind_program(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("COPY", Function::kCopy)
      .value("ADD", Function::kAdd)
      .value("MULTIPLY", Function::kMultiply)
      .value("AFFINE", Function::kAffine)
      .value("SIGMOID", Function::kSigmoid)
      .value("SILU", Function::kSilu)
      .value("SQUARED_RELU", Function::kSquaredRelu)
      .value("SOFT_CAP", Function::kSoftCap)
      .value("SOFTPLUS", Function::kSoftplus)
      .value("SIGNED_ROOT", Function::kSignedRoot)
      .value("SIGMOID_GATE", Function::kSigmoidGate)
      .value("SILU_GATE", Function::kSiluGate)
      .value("GELU_GATE", Function::kGeluGate)
      .value("CLAMPED_SWIGLU", Function::kClampedSwiglu)
      .value("SITU", Function::kSitu)
      .value("DECAY", Function::kDecay)
      .value("SOFTPLUS_DECAY", Function::kSoftplusDecay)
      .value("BOUNDED_DECAY", Function::kBoundedDecay)
      .value("GELU", Function::kGelu)
      .value("EXACT_GELU", Function::kExactGelu);

  nb::class_<BoundProgram> program(module, "Program");
  program.def(nb::init<Device&, int>(), "device"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("run", &BoundProgram::run_chunks, "chunks"_a, "rows"_a, "first"_a = 0, "end"_a = SIZE_MAX)
      .def("take_seconds", &BoundProgram::take_seconds_if_idle);
  bind_attention(program);
  bind_matmuls(program);
  bind_recurrence(program);
  bind_rowwise(program);
}

}  // namespace outrider
