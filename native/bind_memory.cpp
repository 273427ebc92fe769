// The draft memory's part of the Python module.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "arrays.h"
#include "draft_memory.h"

namespace outrider {
namespace {

using namespace nb::literals;
using Record = DraftMemory::Record;

void init(DraftMemory* self, const ByteVector& pages, int num_tokens) {
  require(is_aligned(pages.data()), "a draft memory must be aligned");
  new (self) DraftMemory(pages.data(), pages.size(), num_tokens);
}

Trail start(DraftMemory& memory, const std::vector<int32_t>& tail, int64_t length, double temperature, int top_k,
            double top_p, double min_p, uint64_t seed) {
  return memory.start(tail, length, {temperature, top_k, top_p, min_p, seed, 0, 0, 1, {}});
}

void learn(DraftMemory& memory, Trail& trail, const std::vector<int32_t>& picks, const std::vector<int32_t>& drafts,
           const std::vector<nb::bytes>& packed) {
  std::vector<std::vector<Candidate>> rivals;
  for (const nb::bytes& row : packed) {
    std::vector<Candidate>& own = rivals.emplace_back(row.size() / sizeof(Candidate));
    if (!own.empty()) std::memcpy(own.data(), row.data(), own.size() * sizeof(Candidate));
  }
  memory.learn(trail, picks, drafts, rivals);
}

nb::object save(const DraftMemory& memory, size_t most_bytes) {
  const size_t count = std::min(memory.size(), most_bytes / sizeof(Record));
  PyObject* records = PyBytes_FromStringAndSize(nullptr, count * sizeof(Record));
  if (!records) throw nb::python_error();
  memory.save(reinterpret_cast<uint8_t*>(PyBytes_AsString(records)), count);
  return nb::steal(records);
}

void load(DraftMemory& memory, const nb::bytes& records) {
  require(records.size() % sizeof(Record) == 0, "Its records are not whole.");
  memory.load(static_cast<const uint8_t*>(records.data()), records.size() / sizeof(Record));
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::class_<Trail>(module, "Trail");
  nb::class_<DraftMemory>(module, "DraftMemory")
      .def("__init__", init, "pages"_a.noconvert(), "num_tokens"_a, nb::keep_alive<1, 2>())
      .def_static("capacity", &DraftMemory::capacity, "size_bytes"_a)
      .def("start", start, "tail"_a, "length"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "seed"_a)
      .def("learn", learn, "trail"_a, "picks"_a, "drafts"_a, "rivals"_a)
      .def("guess", &DraftMemory::guess, "trail"_a, "earlier"_a, "most"_a, "least_chance"_a)
      .def("save", save, "most_bytes"_a)
      .def("load", load, "records"_a)
      .attr("TAIL_TOKENS") = DraftMemory::kTailTokens;
}

}  // namespace outrider
