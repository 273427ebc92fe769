// The binding of Program. It checks every array's shape, so that no mistake in Python can reach past a buffer.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "fetch.h"

namespace outrider {
namespace {

using namespace nb::literals;

constexpr int kMaxPosition = 1 << 30;

using StagedArgument = std::tuple<BoundMatrix, ByteVector>;
using ProjectionArgument =
    std::tuple<StagedArgument, std::optional<StagedArgument>, std::optional<FloatRows>, FloatRows>;
using MappedArgument = std::tuple<ByteVector, int64_t>;  // a weight, and the bytes of each part

class BoundProgram {
 public:
  BoundProgram(Device& device, int max_rows) : program_(device, max_rows) { require(max_rows > 0, "no rows"); }

  void embed(const BoundMatrix& table, const FloatRows& out) {
    require(!table.matrix.input_scales && !table.matrix.input_order, "an embedding must have plain columns");
    limits().tokens = std::min(limits().tokens, table.matrix.out_features);
    limits().needs_chunks = true;
    program_.add(Embed{keep(table), output(out, table.matrix.in_features)});
  }

  void matmul(const FloatRows& x, const std::vector<ProjectionArgument>& projections) {
    Matmul op{input(x), {}, {}};
    for (const auto& [weight, gate, addend, out] : projections) {
      Projection projection{staged(op, weight), gate ? staged(op, *gate) : StagedMatrix{}, {}, {}};
      const int width = projection.weight.out_features;
      require(!gate || projection.gate.out_features == width, "a gate must match its projection");
      projection.addend = addend ? input(*addend, width) : Rows{};
      projection.out = output(out, width);
      op.projections.push_back(projection);
    }
    require(!projections.empty(), "a matmul needs a projection");
    program_.add(std::move(op));
  }

  void head_matmul(const FloatRows& x, const StagedArgument& weight, int heads, const FloatRows& out) {
    const Stack matrices = stack(weight, heads, heads > 0 ? out.shape(1) / heads : 0, heads);
    program_.add(HeadMatmul{input(x, int64_t{heads} * matrices.in_features),
                            output(out, heads * matrices.member_outputs), matrices});
  }

  void route(const FloatRows& logits, const std::optional<FloatRows>& bias, const FloatRows& out, bool sigmoid,
             bool normalised, float gain) {
    const Rows rows = input(logits), routes = output(out, out.shape(1));
    require(rows.width <= kMaxExperts && routes.width % 2 == 0 && routes.width / 2 <= rows.width, "bad routes");
    program_.add(Route{rows, bias ? input(*bias, rows.width) : Rows{}, routes, sigmoid, normalised, gain});
  }

  // `hidden` and `results` have a row for each choice of each row, and `order` four int32 for each, and one more.
  void experts(const FloatRows& x, const FloatRows& routes, const std::array<StagedArgument, 3>& weights, int count,
               float gate_cap, float up_cap, const FloatRows& hidden, const FloatRows& results, const ByteVector& order,
               const FloatRows& out) {
    const int chosen = input(routes).width / 2;
    const int64_t visits = int64_t{limits().rows} * chosen;
    require(chosen > 0 && count <= kMaxExperts, "bad experts");
    require(static_cast<int64_t>(std::min(hidden.shape(0), results.shape(0))) >= visits &&
                static_cast<int64_t>(order.size()) >= 4 * (4 * visits + 1) && is_aligned(order.data()),
            "too little room for the experts");
    const Stack gate = stack(weights[0], count, hidden.shape(1), chosen),
                up = stack(weights[1], count, hidden.shape(1), chosen);
    const Stack down = stack(weights[2], count, out.shape(1), chosen);
    require(up.in_features == gate.in_features && (up.staged != gate.staged || is_staged_alike(up, gate)),
            "unequal staged forms");
    auto* numbers = reinterpret_cast<int32_t*>(keep(order).data());
    program_.add(Experts{input(x, gate.in_features), input(routes, 2 * chosen), output(out, out.shape(1)), gate, up,
                         down, Glu{gate_cap, up_cap}, output(hidden, down.in_features), output(results, out.shape(1)),
                         numbers, numbers + visits, reinterpret_cast<ExpertGroup*>(numbers + visits + 1)});
  }

  // `check` gets the GIL.
  void fetch_experts(const FloatRows& routes, const std::vector<MappedArgument>& stacks, const Fetch::Check& check) {
    program_.pause([fetch = fetch_of(stacks, check), chosen = input(routes)](const Step& step) mutable {
      fetch.fetch_experts(chosen, step.rows);
    });
  }

  void fetch_tokens(int tokens_per_part, const MappedArgument& table, const Fetch::Check& check) {
    require(tokens_per_part > 0, "an empty part");
    program_.pause([fetch = fetch_of({table}, check), tokens_per_part](const Step& step) mutable {
      fetch.fetch_tokens(step, tokens_per_part);
    });
  }

  void mix(const FloatRows& norm, const FloatRows& query, const std::vector<FloatRows>& values, const FloatRows& out,
           float eps) {
    const int64_t width = out.shape(1);
    Mix op{input(norm, width), input(query, width), output(out, width), {}, eps};
    for (const FloatRows& value : values) op.values.push_back(input(value, width));
    program_.add(std::move(op));
  }

  void repeat(const FloatRows& x, const FloatRows& out) {
    const Repeat op{input(x), output(out, out.shape(1))};
    require(op.out.width % op.x.width == 0, "the repeats must fill the row");
    program_.add(op);
  }

  void norm(const FloatRows& x, const std::optional<FloatRows>& weight, const FloatRows& out, int group, float eps,
            float gain) {
    const Rows rows = input(x);
    require(group > 0 && rows.width % group == 0, "a norm's groups must fill the row");
    program_.add(Norm{rows, weight ? input(*weight, group) : Rows{}, output(out, rows.width), group, eps, gain});
  }

  void pointwise(Function function, const FloatRows& a, const std::optional<FloatRows>& b, const FloatRows& out,
                 float first, float second) {
    const Rows rows = input(a);
    program_.add(Pointwise{function, rows, b ? input(*b, rows.width) : Rows{}, output(out, rows.width), first, second});
  }

  void rope_angles(const std::vector<float>& frequencies, float gain, const FloatRows& out) {
    limits().needs_chunks = true;
    program_.add(RopeAngles{frequencies, output(out, 2 * frequencies.size()), gain});
  }

  void rope(const FloatRows& x, const FloatRows& angles, const FloatRows& out, int head_dim) {
    const Rope op{input(x), input(angles), output(out, x.shape(1)), head_dim};
    require(op.angles.width <= head_dim && op.x.width % head_dim == 0, "RoPE's heads do not fit");
    program_.add(op);
  }

  void store_kv(const FloatRows& k, const FloatRows& v, const ByteRows& blocks, Format format, int heads, int dim) {
    const KvLayer cache = kv_layer(blocks, format, heads, dim);
    program_.add(StoreKv{input(k, heads * dim), input(v, heads * dim), cache});
  }

  void attention(const FloatRows& q, const FloatRows& out, const ByteRows& blocks, Format format, int heads, int dim,
                 float scale, int first_position, const FloatVector& partials) {
    require(first_position >= 0 && first_position < kBlockTokens, "the first key must lie in the first block");
    const KvLayer cache = kv_layer(blocks, format, heads, dim);
    require(q.shape(1) % (heads * dim) == 0, "query heads must be a multiple of the KV heads");
    program_.add(Attention{input(q), output(out, q.shape(1)), cache, scale, first_position, keep(partials).data(),
                           static_cast<int64_t>(partials.size()), Rows{}});
  }

  void store_latent(const FloatRows& latent, const FloatRows& shared, const ByteRows& blocks, Format format) {
    const Rows k = input(shared), v = input(latent);
    program_.add(StoreKv{k, v, latent_layer(blocks, format, v.width, k.width)});
  }

  void latent_attention(const FloatRows& q, const FloatRows& shared_q, const FloatRows& out, const ByteRows& blocks,
                        Format format, int dim, int shared_dim, float scale, const FloatVector& partials) {
    const KvLayer cache = latent_layer(blocks, format, dim, shared_dim);
    const Rows queries = input(q);
    require(queries.width % dim == 0, "the queries must fill the row");
    program_.add(Attention{queries, output(out, queries.width), cache, scale, 0, keep(partials).data(),
                           static_cast<int64_t>(partials.size()),
                           input(shared_q, int64_t{queries.width} / dim * shared_dim)});
  }

  void causal_conv(const FloatRows& x, const FloatRows& taps, const FloatRows& out, const ByteRows& window,
                   const std::optional<ByteRows>& log) {
    const Rows rows = input(x), tap_rows = to_rows(keep(taps));
    require(tap_rows.width == rows.width && taps.shape(0) >= 2 && taps.shape(0) <= kMaxConvTaps, "bad taps");
    const int num_taps = static_cast<int>(taps.shape(0));
    program_.add(CausalConv{rows, tap_rows, output(out, rows.width), num_taps,
                            slots(window, int64_t{4} * (num_taps - 1) * rows.width), log_of(log, rows.width)});
  }

  void delta_rule(const FloatRows& q, const FloatRows& k, const FloatRows& v, const FloatRows& decay,
                  const FloatRows& beta, const FloatRows& out, int key_dim, const ByteRows& state, Format format,
                  const std::optional<ByteRows>& log) {
    const Rows keys = input(k), values = input(v), decays = input(decay);
    require(key_dim > 0 && key_dim <= kMaxHeadDim && keys.width % key_dim == 0, "bad key heads");
    const int key_heads = keys.width / key_dim, heads = input(beta).width, value_dim = values.width / heads;
    require(values.width % heads == 0 && heads % key_heads == 0, "bad value heads");
    require(decays.width == heads || decays.width == int64_t{heads} * key_dim, "bad decays");
    require(format == kF32 || format == kBf16, "bad state format");
    program_.add(DeltaRule{input(q, keys.width), keys, values, decays, input(beta, heads), output(out, values.width),
                           key_heads, heads, key_dim, value_dim, decays.width / heads,
                           slots(state, int64_t{key_dim} * values.width * element_bits(format) / 8), format,
                           log_of(log, int64_t{heads} * (key_dim + value_dim) + decays.width)});
  }

  // A chunk is (tokens, start, slot, blocks, committed, commit_to). A program that needs no chunks takes only `rows`.
  void run(const nb::iterable& chunks, int rows) {
    require(!running_, "the program is running");
    for (auto* list : {&step_.tokens, &step_.positions, &step_.chunk_of_row, &step_.blocks}) list->clear();
    step_.chunks.clear();
    for (const nb::handle fields : chunks) read_chunk(fields);
    step_.rows = step_.chunks.empty() ? rows : static_cast<int>(step_.tokens.size());
    running_ = true;
    const struct Finally {
      bool& running;
      ~Finally() { running = false; }
    } finally{running_};
    nb::gil_scoped_release release;
    program_.run(step_);
  }

  std::vector<double> take_seconds() {
    require(!running_, "the program is running");
    return program_.take_seconds();
  }

 private:
  Limits& limits() { return program_.limits; }

  static int append(std::vector<int32_t>& to, nb::handle numbers) {
    const size_t before = to.size();
    for (const nb::handle number : numbers) to.push_back(nb::cast<int32_t>(number));
    return static_cast<int>(to.size() - before);
  }

  void read_chunk(nb::handle fields) {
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
    for (int position = chunk.start; position < chunk.end(); ++position) step_.positions.push_back(position);
    step_.chunk_of_row.resize(step_.tokens.size(), static_cast<int>(step_.chunks.size()));
    step_.chunks.push_back(chunk);
  }

  template <class Array>
  const Array& keep(const Array& array) {
    kept_.emplace_back(array);
    return array;
  }

  Matrix keep(const BoundMatrix& bound) {
    keep(bound.data), keep(bound.input_scales), keep(bound.input_order);
    return bound.matrix;
  }

  // An array of one row is a constant, repeated for every row.
  Rows input(const FloatRows& array, int64_t width = 0) {
    require(array.shape(0) == 1 || static_cast<int64_t>(array.shape(0)) >= limits().rows, "a buffer has too few rows");
    require(width == 0 || static_cast<int64_t>(array.shape(1)) == width, "a buffer has the wrong width");
    return to_rows(keep(array));
  }

  Rows output(const FloatRows& array, int64_t width) {
    require(static_cast<int64_t>(array.shape(0)) >= limits().rows && width > 0, "an output is too small");
    return input(array, width);
  }

  static bool is_staged_alike(const Matrix& a, const Matrix& b) {
    return a.format == b.format && a.input_scales == b.input_scales && a.input_order == b.input_order;
  }

  StagedMatrix staged(const StagedArgument& argument, int64_t inputs_per_row) {
    const auto& [bound, place] = argument;
    const StagedMatrix matrix{keep(bound), keep(place).data()};
    const int64_t inputs = limits().rows * inputs_per_row;
    require(inputs <= INT_MAX && is_aligned(matrix.staged) &&
                static_cast<int64_t>(place.size()) >= inputs * staged_row_bytes(matrix.format, matrix.in_features),
            "too little room to stage an input");
    return matrix;
  }

  Stack stack(const StagedArgument& argument, int size, int64_t member_outputs, int inputs_per_row) {
    const Stack matrices{staged(argument, inputs_per_row), size, static_cast<int>(member_outputs)};
    require(size > 0 && matrices.out_features == size * ceil_div(member_outputs, kColumnGroup) * kColumnGroup,
            "a stack does not match its output");
    return matrices;
  }

  StagedMatrix staged(Matmul& op, const StagedArgument& argument) {
    const StagedMatrix matrix = staged(argument, 1);
    require(matrix.in_features == op.x.width, "a matrix does not match its input");
    const auto twin = std::find_if(op.stagings.begin(), op.stagings.end(),
                                   [&](const StagedMatrix& other) { return other.staged == matrix.staged; });
    if (twin == op.stagings.end()) op.stagings.push_back(matrix);
    else require(is_staged_alike(*twin, matrix), "unequal staged forms");
    return matrix;
  }

  Fetch fetch_of(const std::vector<MappedArgument>& arguments, const Fetch::Check& check) {
    std::vector<MappedWeight> weights;
    for (const auto& [data, part_bytes] : arguments)
      weights.push_back({keep(data).data(), static_cast<int64_t>(data.size()), part_bytes});
    return Fetch(std::move(weights), check);
  }

  Pool pool(const ByteRows& array, int64_t bytes, int& limit) {
    require(static_cast<int64_t>(array.shape(1)) >= bytes && array.stride(1) == 1, "a pool's entries are too small");
    require(is_aligned(array.data()) && (array.shape(0) == 1 || array.stride(0) % 4 == 0), "a pool is misaligned");
    limit = std::min<int64_t>(limit, array.shape(0));
    limits().needs_chunks = true;
    return {keep(array).data(), array.stride(0)};
  }

  Pool slots(const ByteRows& array, int64_t bytes) {
    limits().needs_slots = true;
    return pool(array, bytes, limits().slots);
  }

  Pool pages(const ByteRows& blocks, Format format, int64_t bytes) {
    require(format == kF32 || format == kF16 || format == kQ8, "bad KV format");
    limits().needs_blocks = true;
    return pool(blocks, bytes, limits().blocks);
  }

  KvLayer kv_layer(const ByteRows& blocks, Format format, int heads, int dim) {
    require(heads > 0 && dim > 0 && dim <= kMaxHeadDim, "bad KV heads");
    return {pages(blocks, format, heads * kv_page_bytes(format, dim)), format, heads, dim};
  }

  KvLayer latent_layer(const ByteRows& blocks, Format format, int dim, int shared_dim) {
    require(dim > 0 && dim <= kMaxHeadDim && shared_dim > 0 && shared_dim <= kMaxSharedDim, "bad latents");
    return {pages(blocks, format, latent_page_bytes(format, dim + shared_dim)), format, 1, dim, shared_dim};
  }

  Log log_of(const std::optional<ByteRows>& array, int64_t row_floats) {
    const int rows = array ? static_cast<int>(array->shape(1) / (4 * row_floats)) : 0;
    limits().log_rows = std::min(limits().log_rows, rows);
    return {array ? slots(*array, 4 * row_floats) : Pool{}, rows, row_floats};
  }

  Program program_;
  Step step_;
  bool running_ = false;  // guarded by the GIL
  std::vector<nb::ndarray<>> kept_;
};

auto array(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("COPY", Function::kCopy)
      .value("ADD", Function::kAdd)
      .value("SIGMOID", Function::kSigmoid)
      .value("SIGMOID_GATE", Function::kSigmoidGate)
      .value("SILU_GATE", Function::kSiluGate)
      .value("SOFTPLUS_DECAY", Function::kSoftplusDecay)
      .value("BOUNDED_DECAY", Function::kBoundedDecay)
      .value("SITU", Function::kSitu);

  using P = BoundProgram;
  nb::class_<P>(module, "Program")
      .def(nb::init<Device&, int>(), "device"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("embed", &P::embed, "table"_a, array("out"))
      .def("matmul", &P::matmul, array("x"), array("projections"))
      .def("head_matmul", &P::head_matmul, array("x"), array("weight"), "heads"_a, array("out"))
      .def("route", &P::route, array("logits"), array("bias").none(), array("out"), "sigmoid"_a, "normalised"_a,
           "gain"_a)
      .def("experts", &P::experts, array("x"), array("routes"), array("weights"), "count"_a, "gate_cap"_a, "up_cap"_a,
           array("hidden"), array("results"), array("order"), array("out"))
      .def("fetch_experts", &P::fetch_experts, array("routes"), array("stacks"), "check"_a)
      .def("fetch_tokens", &P::fetch_tokens, "tokens_per_part"_a, array("table"), "check"_a)
      .def("mix", &P::mix, array("norm"), array("query"), array("values"), array("out"), "eps"_a)
      .def("repeat", &P::repeat, array("x"), array("out"))
      .def("norm", &P::norm, array("x"), array("weight").none(), array("out"), "group"_a, "eps"_a, "gain"_a)
      .def("pointwise", &P::pointwise, "function"_a, array("a"), array("b").none(), array("out"), "first"_a = 0.f,
           "second"_a = 0.f)
      .def("rope_angles", &P::rope_angles, "frequencies"_a, "gain"_a, array("out"))
      .def("rope", &P::rope, array("x"), array("angles"), array("out"), "head_dim"_a)
      .def("store_kv", &P::store_kv, array("k"), array("v"), array("blocks"), "format"_a, "heads"_a, "head_dim"_a)
      .def("attention", &P::attention, array("q"), array("out"), array("blocks"), "format"_a, "heads"_a, "head_dim"_a,
           "scale"_a, "first_position"_a, array("partials"))
      .def("store_latent", &P::store_latent, array("latent"), array("shared"), array("blocks"), "format"_a)
      .def("latent_attention", &P::latent_attention, array("q"), array("shared_q"), array("out"), array("blocks"),
           "format"_a, "latent_dim"_a, "shared_dim"_a, "scale"_a, array("partials"))
      .def("causal_conv", &P::causal_conv, array("x"), array("taps"), array("out"), array("window"),
           array("log").none())
      .def("delta_rule", &P::delta_rule, array("q"), array("k"), array("v"), array("decay"), array("beta"),
           array("out"), "key_dim"_a, array("state"), "format"_a, array("log").none())
      .def("run", &P::run, "chunks"_a, "rows"_a)
      .def("take_seconds", &P::take_seconds);
}

}  // namespace outrider
