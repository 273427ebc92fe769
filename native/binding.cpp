// The Python module. Its interface is typed in src/outrider/backends/native/_native.pyi.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "draft_memory.h"
#include "isas.h"
#include "sampler.h"

namespace outrider {
namespace {

using namespace nb::literals;

void bind_formats(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  for (int index = 0; index < kNumFormats; ++index) formats.value(kFormats[index].name, Format{index});
  formats.def_prop_ro("is_ggml", is_ggml).def_prop_ro("is_coded", is_coded);
  formats.def_prop_ro("takes_headroom", takes_headroom);
  formats.def_prop_ro("has_grid", [](Format format) { return row_of(format).ggml.grid_entries != 0; });
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("COLUMN_GROUP") = kColumnGroup;
  module.attr("ITEM_PACKED_WORDS") = kItemPackedWords;
  module.attr("MAX_CHOSEN_GROUPS") = kMaxChosenGroups;
  module.attr("MAX_CONV_TAPS") = kMaxConvTaps;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_SHARED_DIM") = kMaxSharedDim;
  module.attr("SPAN_TOKENS") = kSpanTokens;
  module.def("matrix_bytes", matrix_bytes, "format"_a, "out_features"_a, "in_features"_a);
  module.def("staged_row_bytes", staged_row_bytes, "format"_a, "in_features"_a);
}

void init_matrix(BoundMatrix* self, const ByteVector& data, Format format, int out_features, int in_features,
                 const std::optional<FloatVector>& scales, const std::optional<IntVector>& order,
                 const std::optional<WordVector>& grid) {
  require(out_features > 0 && in_features > 0, "bad matrix");
  require(!is_ggml(format) || (in_features % row_of(format).ggml.weights == 0 && !scales),
          "ggml's blocks are whole, and unscaled");
  require(
      static_cast<int64_t>(data.size()) == matrix_bytes(format, out_features, in_features) && is_aligned(data.data()),
      "a matrix has the wrong size");
  require(!scales || static_cast<int64_t>(scales->size()) == in_features, "a matrix needs a scale per input");
  const auto is_input = [&](int32_t index) { return index >= 0 && index < in_features; };
  require(!order || (static_cast<int64_t>(order->size()) == in_features &&
                     std::all_of(order->data(), order->data() + in_features, is_input)),
          "each column must name an input");
  const size_t entries = row_of(format).ggml.grid_entries;
  require(grid ? entries && grid->size() == entries * 3 / 2 && is_aligned(grid->data()) : !entries,
          "a matrix needs its format's grid");
  const auto is_entry = [](uint32_t ranks) { return (ranks & 0xf0f0f0f0) == 0; };
  require(!grid || std::all_of(grid->data(), grid->data() + entries, is_entry), "a grid's bytes must be under 16");
  const Matrix matrix{data.data(),
                      format,
                      out_features,
                      in_features,
                      scales ? scales->data() : nullptr,
                      order ? order->data() : nullptr,
                      grid ? grid->data() : nullptr};
  new (self) BoundMatrix{matrix, data, scales.value_or(FloatVector{}), order.value_or(IntVector{}),
                         grid.value_or(WordVector{})};
}

int checked_count(const Matrix& matrix, size_t rows, int first_output) {
  const int64_t end = first_output + static_cast<int64_t>(rows);
  require(first_output >= 0 && first_output % kColumnGroup == 0 &&
              (end == matrix.out_features || (end < matrix.out_features && end % kColumnGroup == 0)),
          "weights are packed in whole column groups");
  return static_cast<int>(rows);
}

void pack(Device& device, const BoundMatrix& bound, const FloatRows& weights, int first_output) {
  const Matrix matrix = bound.in_arithmetic(device.is_universal);
  const Rows rows = to_rows(weights);
  require(!is_ggml(matrix.format), "this format takes quantised blocks");
  require(rows.width == matrix.in_features, "the weights have the wrong width");
  const int count = checked_count(matrix, weights.shape(0), first_output);
  nb::gil_scoped_release release;
  device.pool.run([&](Worker& worker) { device.kernels.pack(rows, count, matrix, first_output, worker); });
}

void repack(Device& device, const BoundMatrix& bound, const ByteRows& blocks, int first_output) {
  const Matrix matrix = bound.in_arithmetic(device.is_universal);
  require(is_ggml(matrix.format), "this format takes floats");
  const GgmlBlock& stored = row_of(matrix.format).ggml;
  const size_t row_blocks = matrix.in_features / stored.weights;
  require(blocks.shape(1) == row_blocks * stored.bytes && blocks.stride(1) == 1, "the blocks have the wrong width");
  const BlockRows rows{blocks.data(), blocks.stride(0)};
  const int count = checked_count(matrix, blocks.shape(0), first_output);
  nb::gil_scoped_release release;
  device.pool.run([&](Worker& worker) { device.kernels.repack(rows, count, matrix, first_output, worker); });
}

int level_offset(const Device& device, Format format) { return device.kernels.level_offset(format); }

void bind_device(nb::module_& module) {
  module.def("usable_isas", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.push_back(set->name);
    return names;
  });
  module.def("supported_isas", supported_isas);
  module.def("spare_isas", spare_isas);
  nb::class_<BoundMatrix>(module, "Matrix")
      .def("__init__", init_matrix, "data"_a.noconvert(), "format"_a, "out_features"_a, "in_features"_a,
           "input_scales"_a.noconvert().none(), "input_order"_a.noconvert().none() = nb::none(),
           "grid"_a.noconvert().none() = nb::none());
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, bool>(), "isa"_a, "threads"_a, "universal"_a = false)
      .def("pack", pack, "matrix"_a, "weights"_a.noconvert(), "first_output"_a)
      .def("repack", repack, "matrix"_a, "blocks"_a.noconvert(), "first_output"_a)
      .def_ro("isa", &Device::isa)
      .def_ro("is_universal", &Device::is_universal)
      .def_prop_ro("panel_outputs", [](const Device& device) { return device.kernels.panel_outputs; })
      .def("level_offset", level_offset, "format"_a)
      .def(
          "bind_threads", [](Device& device, const std::vector<std::vector<int>>& cpus) { device.pool.bind(cpus); },
          "cpus"_a)
      .def("halt", [](Device& device) { device.pool.halt(); });
}

constexpr size_t kScratchBytesPerToken = sizeof(float) + sizeof(Candidate);

SamplerScratch checked_scratch(const Sampler& sampler, const ByteVector& scratch) {
  const size_t tokens = sampler.num_tokens();
  require(scratch.size() >= tokens * kScratchBytesPerToken && is_aligned(scratch.data()), "too little scratch");
  float* scores = reinterpret_cast<float*>(scratch.data());
  return {scores, reinterpret_cast<Candidate*>(scores + tokens)};
}

const float* checked_logits(const Sampler& sampler, const FloatVector& logits) {
  require(logits.size() >= static_cast<size_t>(sampler.num_tokens()), "too few logits");
  return logits.data();
}

const uint8_t* checked_mask(const Sampler& sampler, const std::optional<nb::bytes>& mask) {
  require(!mask || mask->size() * 8 >= static_cast<size_t>(sampler.num_tokens()), "the mask is too short");
  return mask ? static_cast<const uint8_t*>(mask->data()) : nullptr;
}

int pick(const Sampler& sampler, const FloatVector& logits, int64_t position, const ByteVector& scratch,
         const std::optional<nb::bytes>& mask) {
  const uint8_t* bits = checked_mask(sampler, mask);
  return sampler.pick(checked_logits(sampler, logits), bits, position, checked_scratch(sampler, scratch));
}

nb::bytes rivals(const Sampler& sampler, const FloatVector& logits, const ByteVector& scratch,
                 const std::optional<nb::bytes>& mask) {
  const SamplerScratch room = checked_scratch(sampler, scratch);
  const int count = sampler.rivals(checked_logits(sampler, logits), checked_mask(sampler, mask), kRivals, room);
  return nb::bytes(room.candidates, count * sizeof(Candidate));
}

using RareArgument =
    std::tuple<IntVector, nb::ndarray<uint16_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>, FloatVector>;

std::optional<std::pair<int, double>> guess(const Sampler& sampler, const FloatVector& logits, int64_t position,
                                            const std::vector<int>& earlier, const ByteVector& scratch,
                                            const std::optional<RareArgument>& argument,
                                            const std::optional<IntVector>& common, float gain, float cap) {
  RareTokens rare;
  if (argument) {
    const auto& [ids, rows, hidden] = *argument;
    require(rows.shape(0) == ids.size() && rows.shape(1) == hidden.size() && rows.size() <= INT_MAX / 2,
            "rare tokens need a row each");
    rare = {static_cast<int>(ids.size()),
            static_cast<int>(hidden.size()),
            ids.data(),
            rows.data(),
            hidden.data(),
            gain,
            cap};
  }
  require(!common || common->size() <= logits.size(), "every id needs a logit");
  const int count = static_cast<int>(std::min<size_t>(common ? common->size() : logits.size(), INT_MAX));
  const auto result = sampler.guess(logits.data(), common ? common->data() : nullptr, count, rare, position, earlier,
                                    checked_scratch(sampler, scratch));
  return result.first < 0 ? std::nullopt : std::optional(result);
}

void init_sampler(Sampler* self, const Device& device, int num_tokens, const std::vector<int>& prompt,
                  double temperature, int top_k, double top_p, double min_p, uint64_t seed, float presence_penalty,
                  float frequency_penalty, float repetition_penalty, const std::vector<std::pair<int, float>>& bias) {
  new (self) Sampler(
      device, num_tokens,
      {temperature, top_k, top_p, min_p, seed, presence_penalty, frequency_penalty, repetition_penalty, bias}, prompt);
}

void bind_sampler(nb::module_& module) {
  module.attr("SAMPLER_BYTES_PER_TOKEN") = kScratchBytesPerToken;
  nb::class_<Sampler>(module, "Sampler")
      .def("__init__", init_sampler, "device"_a, "num_tokens"_a, "prompt"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a, "seed"_a, "presence_penalty"_a, "frequency_penalty"_a, "repetition_penalty"_a, "bias"_a)
      .def("guess", guess, "logits"_a.noconvert(), "position"_a, "earlier"_a, "scratch"_a.noconvert(),
           "rare"_a.noconvert().none(), "ids"_a.noconvert().none() = nb::none(), "gain"_a = 1.f, "cap"_a = 0.f)
      .def("observe", &Sampler::observe, "token"_a)
      .def("pick", pick, "logits"_a.noconvert(), "position"_a, "scratch"_a.noconvert(), "mask"_a.none() = nb::none())
      .def("rivals", rivals, "logits"_a.noconvert(), "scratch"_a.noconvert(), "mask"_a.none() = nb::none())
      .def(
          "likeliest",
          [](const Sampler& sampler, const FloatVector& logits, int count, const ByteVector& scratch) {
            return sampler.likeliest(checked_logits(sampler, logits), count, checked_scratch(sampler, scratch));
          },
          "logits"_a.noconvert(), "count"_a, "scratch"_a.noconvert())
      .def(
          "log_sum_exp",
          [](const Sampler& sampler, const FloatVector& logits) {
            require(logits.size() > 0 && logits.size() <= INT_MAX, "bad logits");
            return sampler.log_sum_exp(logits.data(), static_cast<int>(logits.size()));
          },
          "logits"_a.noconvert());
}

}  // namespace
}  // namespace outrider

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a forked child can never free what its parent's engine thread held
  outrider::bind_formats(module);
  outrider::bind_device(module);
  outrider::bind_sampler(module);
  outrider::bind_program(module);
  outrider::bind_memory(module);
}
