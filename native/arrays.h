// NumPy arrays as the binding takes them. It never converts one: native code keeps pointers into the originals.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "program.h"

namespace outrider {

namespace nb = nanobind;

using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using FloatVector = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using IntVector = nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using IntRows = nb::ndarray<const int32_t, nb::ndim<2>, nb::device::cpu>;
using WordVector = nb::ndarray<uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
using ByteVector = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 4 == 0; }

inline Rows to_rows(const FloatRows& array) {
  require(array.shape(1) > 0 && array.shape(1) <= INT_MAX / 2, "a row is empty or too wide");
  require((array.stride(1) == 1 || array.shape(1) == 1) && is_aligned(array.data()), "a row must be contiguous");
  return {array.data(), array.shape(0) == 1 ? 0 : array.stride(0), static_cast<int>(array.shape(1))};
}

// A matrix, with the arrays that hold it.
struct BoundMatrix {
  Matrix matrix;
  ByteVector data;
  FloatVector input_scales;
  IntVector input_order;
  WordVector grid;

  Matrix in_arithmetic(bool is_universal) const {
    Matrix copy = matrix;
    copy.is_universal = is_universal;
    return copy;
  }
};

void bind_memory(nb::module_& module);
void bind_program(nb::module_& module);

}  // namespace outrider
