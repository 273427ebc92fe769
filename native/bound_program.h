// A Program as Python builds it. Every array's shape is checked, so that no mistake in Python can reach past a buffer.
#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"

namespace outrider {

using namespace nb::literals;

constexpr int kMaxPosition = 1 << 30;

using OptionalRows = std::optional<FloatRows>;

// A program, with the arrays that its instructions point into. The bind_*.cpp files add the instructions.
class BoundProgram : public Program {
 public:
  BoundProgram(Device& device, int max_rows) : Program(device, max_rows) {
    require(max_rows > 0, "no rows");
    step_.is_universal = device.is_universal;
  }

  // A chunk is a tuple of the fields of Python's `Chunk`. A program that needs no chunks takes only `rows`.
  void run_chunks(const nb::iterable& chunks, int rows, size_t first, size_t end);

  std::vector<double> take_seconds_if_idle() {
    require(!running_, "the program is running");
    return take_seconds();
  }

  template <class Array>
  const Array& keep(const Array& array) {
    kept_.emplace_back(array);
    return array;
  }

  Matrix keep(const BoundMatrix& bound) {
    keep(bound.data), keep(bound.input_scales), keep(bound.input_order), keep(bound.grid);
    return bound.in_arithmetic(step_.is_universal);
  }

  // An array of one row is a constant, repeated for every row.
  Rows input(const FloatRows& array, int64_t width = 0) {
    require(array.shape(0) == 1 || static_cast<int64_t>(array.shape(0)) >= limits.rows, "a buffer has too few rows");
    require(width == 0 || static_cast<int64_t>(array.shape(1)) == width, "a buffer has the wrong width");
    return to_rows(keep(array));
  }

  Rows input_if(const OptionalRows& array, int64_t width) { return array ? input(*array, width) : Rows{}; }

  // Weights with a row for each member of a stack.
  Rows table(const FloatRows& array, size_t rows, size_t width) {
    require(array.shape(0) == rows && array.shape(1) == width, "a table has the wrong shape");
    return to_rows(keep(array));
  }

  Rows output(const FloatRows& array, int64_t width) {
    require(static_cast<int64_t>(array.shape(0)) >= limits.rows && width > 0, "an output is too small");
    return input(array, width);
  }

  Pool pool(const ByteRows& array, int64_t bytes, int& limit) {
    require(static_cast<int64_t>(array.shape(1)) >= bytes && array.stride(1) == 1, "a pool's entries are too small");
    require(is_aligned(array.data()) && (array.shape(0) == 1 || array.stride(0) % 4 == 0), "a pool is misaligned");
    limit = std::min<int64_t>(limit, array.shape(0));
    limits.needs_chunks = true;
    return {keep(array).data(), array.stride(0)};
  }

  Pool slots(const ByteRows& array, int64_t bytes) {
    limits.needs_slots = true;
    return pool(array, bytes, limits.slots);
  }

  int embedding_width = 0;  // of the table that rows may replace

 private:
  void read_chunk(nb::handle fields, std::vector<FloatRows>& embeddings);
  FloatRows read_embeddings(const Chunk& chunk, nb::handle run);
  void read_rope_positions(const Chunk& chunk, const IntRows& positions);
  void read_bidirectional(const Chunk& chunk, nb::handle range);

  Step step_;
  bool running_ = false;  // guarded by the GIL
  std::vector<nb::ndarray<>> kept_;
};

// Arguments that hold arrays, which must not be converted.
inline auto exact(const char* name) { return nb::arg(name).noconvert(); }
inline auto exact_or_none(const char* name) { return exact(name).none() = nb::none(); }

void bind_attention(nb::class_<BoundProgram>& program);
void bind_matmuls(nb::class_<BoundProgram>& program);
void bind_recurrence(nb::class_<BoundProgram>& program);
void bind_rowwise(nb::class_<BoundProgram>& program);

}  // namespace outrider
