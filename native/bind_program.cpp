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
using FormulaArgument = std::tuple<Function, float, float>;
using OptionalRows = std::optional<FloatRows>;
using RingArgument = std::tuple<int, ByteVector>;                          // its blocks, and the spill
using NgramFetchArgument = std::tuple<int, MappedArgument, Fetch::Check>;  // as fetch_tokens takes them

Formula formula_of(const FormulaArgument& argument) {
  return {std::get<0>(argument), std::get<1>(argument), std::get<2>(argument)};
}

class BoundProgram {
 public:
  BoundProgram(Device& device, int max_rows) : program_(device, max_rows) {
    require(max_rows > 0, "no rows");
    step_.is_universal = device.is_universal;
  }

  void embed(const BoundMatrix& table, const FloatRows& out, bool replaceable) {
    require(!table.matrix.input_scales && !table.matrix.input_order, "an embedding must have plain columns");
    limits().tokens = std::min(limits().tokens, table.matrix.out_features);
    limits().needs_chunks = true;
    require(!replaceable || embedding_width_ == 0, "only one embedding may be replaced");
    if (replaceable) embedding_width_ = table.matrix.in_features;
    program_.add(Embed{keep(table), output(out, table.matrix.in_features), replaceable});
  }

  void look_up(const FloatRows& rows, const FloatRows& index, const FloatRows& out) {
    require(rows.shape(0) > 0 && rows.shape(0) <= INT_MAX, "bad table");
    program_.add(
        LookUp{to_rows(keep(rows)), input(index, 1), output(out, rows.shape(1)), static_cast<int>(rows.shape(0))});
  }

  void tokens(int origin, const FloatRows& out) {
    limits().needs_chunks = true;
    program_.add(Tokens{output(out, 1), origin});
  }

  void ngram_embed(const BoundMatrix& table, const FloatRows& earlier, const FloatRows& out, int end_token,
                   const std::vector<uint64_t>& multipliers, const std::vector<int>& sizes,
                   const std::optional<NgramFetchArgument>& mapped) {
    require(!table.matrix.input_scales && !table.matrix.input_order, "an embedding must have plain columns");
    NgramEmbed op{keep(table), input(earlier), output(out, sizes.size() * table.matrix.in_features),
                  end_token,   multipliers,    {0}};
    require(multipliers.size() == earlier.shape(1) + 1 && sizes.size() % earlier.shape(1) == 0, "bad n-grams");
    for (const int size : sizes) {
      require(size > 0 && size <= table.matrix.out_features - op.first_rows.back(), "the heads do not fit the table");
      op.first_rows.push_back(op.first_rows.back() + size);
    }
    limits().needs_chunks = true;
    if (mapped) {
      const int rows_per_part = std::get<0>(*mapped);
      require(rows_per_part > 0, "an empty part");
      program_.pause([fetch = fetch_of({std::get<1>(*mapped)}, std::get<2>(*mapped)), op,
                      rows_per_part](const Step& step) mutable { fetch.fetch_ngrams(op, step, rows_per_part); });
    }
    program_.add(std::move(op));
  }

  void matmul(const FloatRows& x, const std::vector<ProjectionArgument>& projections, const FormulaArgument& gating) {
    Matmul op{input(x), {}, {}};
    for (const auto& [weight, gate, addend, out] : projections) {
      Projection projection{staged(op, weight), gate ? staged(op, *gate) : StagedMatrix{}, {}, {}, formula_of(gating)};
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

  void route(const FloatRows& logits, const OptionalRows& bias, const FloatRows& out, bool sigmoid, bool normalised,
             float gain, float eps, int groups, int chosen_groups, const OptionalRows& scales) {
    const Rows rows = input(logits), routes = output(out, out.shape(1));
    require(rows.width <= kMaxExperts && routes.width % 2 == 0 && routes.width / 2 <= rows.width, "bad routes");
    require(chosen_groups > 0 && chosen_groups <= groups && rows.width % groups == 0 &&
                (groups == chosen_groups || groups < rows.width) &&
                routes.width / 2 <= rows.width / groups * chosen_groups,
            "bad groups of experts");
    program_.add(Route{rows, input_if(bias, rows.width), input_if(scales, rows.width), routes, sigmoid, normalised,
                       gain, eps, groups, chosen_groups});
  }

  // `weights` are gate, up and down, or only the last two. `hidden` and `results` have a row for each choice of each
  // row, and `order` four int32 for each, and one more.
  void experts(const FloatRows& x, const FloatRows& routes, const std::vector<StagedArgument>& weights, int count,
               const FormulaArgument& activation, const FloatRows& hidden, const FloatRows& results,
               const ByteVector& order, const FloatRows& out, const std::optional<std::array<FloatRows, 2>>& biases) {
    const int chosen = input(routes).width / 2;
    const int64_t visits = int64_t{limits().rows} * chosen;
    const bool is_gated = weights.size() == 3;
    require(chosen > 0 && count <= kMaxExperts && (is_gated || (weights.size() == 2 && !biases)), "bad experts");
    require(static_cast<int64_t>(std::min(hidden.shape(0), results.shape(0))) >= visits &&
                static_cast<int64_t>(order.size()) >= 4 * (4 * visits + 1) && is_aligned(order.data()),
            "too little room for the experts");
    const Stack gate = is_gated ? stack(weights[0], count, hidden.shape(1), chosen) : Stack{};
    const Stack up = stack(weights[is_gated], count, hidden.shape(1), chosen);
    const Stack down = stack(weights.back(), count, out.shape(1), chosen);
    require(
        !is_gated || (up.in_features == gate.in_features && (up.staged != gate.staged || is_staged_alike(up, gate))),
        "unequal staged forms");
    const Rows inner = biases ? table((*biases)[0], count, 2 * hidden.shape(1)) : Rows{};
    const Rows outer = biases ? table((*biases)[1], count, out.shape(1)) : Rows{};
    auto* numbers = reinterpret_cast<int32_t*>(keep(order).data());
    program_.add(Experts{input(x, up.in_features), input(routes, 2 * chosen), output(out, out.shape(1)), gate, up, down,
                         formula_of(activation), inner, outer, output(hidden, down.in_features),
                         output(results, out.shape(1)), numbers, numbers + visits,
                         reinterpret_cast<ExpertGroup*>(numbers + visits + 1)});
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

  void mix(const OptionalRows& norm, const FloatRows& query, const std::vector<FloatRows>& values, const FloatRows& out,
           float eps, float scale) {
    const int64_t width = out.shape(1);
    Mix op{input_if(norm, width), input(query, width), output(out, width), {}, eps, scale};
    for (const FloatRows& value : values) op.values.push_back(input(value, width));
    program_.add(std::move(op));
  }

  void repeat(const FloatRows& x, const FloatRows& out, const OptionalRows& factors) {
    const Repeat op{input(x), input_if(factors, out.shape(1)), output(out, out.shape(1))};
    require(op.out.width % op.x.width == 0, "the repeats must fill the row");
    program_.add(op);
  }

  void group_sum(const FloatRows& x, const FloatRows& out) {
    const GroupSum op{input(x), output(out, out.shape(1))};
    require(op.x.width % op.out.width == 0, "a sum's groups must fill the row");
    program_.add(op);
  }

  void norm(const FloatRows& x, const OptionalRows& weight, const FloatRows& out, int group, float eps, float gain,
            bool clips) {
    const Rows rows = input(x);
    require(group > 0 && rows.width % group == 0, "a norm's groups must fill the row");
    const int weights = weight && weight->shape(1) == x.shape(1) ? rows.width : group;
    program_.add(Norm{rows, input_if(weight, weights), output(out, rows.width), group, eps, gain, clips});
  }

  void layer_norm(const FloatRows& x, const FloatRows& weight, const OptionalRows& bias, const FloatRows& out,
                  float eps) {
    const Rows rows = input(x);
    program_.add(LayerNorm{rows, input(weight, rows.width), input_if(bias, rows.width), output(out, rows.width), eps});
  }

  void clamp(const FloatRows& x, const FloatRows& low, const FloatRows& high, const FloatRows& out) {
    program_.add(Clamp{input(x), input(low, 1), input(high, 1), output(out, x.shape(1))});
  }

  void pointwise(Function function, const FloatRows& a, const OptionalRows& b, const FloatRows& out, float first,
                 float second) {
    const Rows rows = input(a);
    program_.add(Pointwise{{function, first, second}, rows, input_if(b, rows.width), output(out, rows.width)});
  }

  void position_gain(float beta, int period, bool stepped, const FloatRows& out) {
    require(period > 0, "an empty period");
    limits().needs_chunks = true;
    program_.add(PositionGain{output(out, 1), beta, period, stepped});
  }

  void rope_angles(const std::vector<float>& frequencies, float gain, const FloatRows& out, int shift,
                   std::vector<int> axes, const OptionalRows& positions) {
    const Rows given = input_if(positions, 0);
    if (axes.empty()) axes.resize(frequencies.size());
    require(axes.size() == frequencies.size(), "each frequency needs an axis");
    for (const int axis : axes) require(axis >= 0 && axis < (positions ? given.width : kRopeAxes), "no such axis");
    limits().needs_chunks = true;
    program_.add(RopeAngles{frequencies, output(out, 2 * frequencies.size()), gain, shift, std::move(axes), given});
  }

  void rope(const FloatRows& x, const FloatRows& angles, const FloatRows& out, int head_dim) {
    const Rope op{input(x), input(angles), output(out, x.shape(1)), head_dim};
    require(op.angles.width <= head_dim && op.x.width % head_dim == 0, "RoPE's heads do not fit");
    program_.add(op);
  }

  void store_kv(const FloatRows& k, const FloatRows& v, const ByteRows& blocks, Format format, int heads, int dim,
                int window, const std::optional<RingArgument>& ring) {
    const KvLayer cache = kv_layer(blocks, format, heads, dim, window, ring);
    program_.add(StoreKv{input(k, int64_t{heads} * dim), input(v, int64_t{heads} * dim), cache});
  }

  void choose_keys(const FloatRows& q, const FloatRows& k, const FloatRows& out, const ByteRows& blocks, Format format,
                   int group) {
    const Rows queries = input(q), keys = input(k), chosen = output(out, out.shape(1));
    require(queries.width % keys.width == 0, "the queries must fill the row");
    require(group > 0 && chosen.width <= kMaxChosenGroups, "bad groups of keys");
    program_.add(
        ChooseKeys{queries, keys, chosen, pages(blocks, format, index_page_bytes(format, keys.width)), format, group});
  }

  // `bias` is the relative values and the table of distances, and `chosen` the groups and the tokens in each.
  void attention(const FloatRows& q, const FloatRows& out, const ByteRows& blocks, Format format, int heads, int dim,
                 float scale, int first_position, const FloatVector& partials, int window,
                 const std::optional<RingArgument>& ring, const OptionalRows& sinks,
                 const std::optional<std::array<FloatRows, 2>>& bias,
                 const std::optional<std::tuple<FloatRows, int>>& chosen, bool bidirectional) {
    Attention op =
        attention_over(kv_layer(blocks, format, heads, dim, window, ring), q, out, scale, first_position, partials);
    const int query_heads = op.q.width / dim;
    op.sinks = input_if(sinks, query_heads);
    if (bias) {
      const auto& [relative, distances] = *bias;
      op.distances = to_rows(keep(distances));
      require(distances.shape(0) > 0, "an empty table");
      op.relative = input(relative, query_heads * distances.shape(0));
    }
    if (chosen) {
      op.chosen = input(std::get<0>(*chosen)), op.chosen_group = std::get<1>(*chosen);
      require(op.chosen_group > 0 && window == 0 && first_position == 0, "bad groups of keys");
    }
    require(!bidirectional || !(bias || chosen), "bidirectional attention takes no bias or groups");
    op.is_bidirectional = bidirectional;
    program_.add(op);
  }

  void item_attention(const FloatRows& q, const FloatRows& k, const FloatRows& v, const FloatRows& out, int dim,
                      float scale, bool may_round, const FloatVector& packed) {
    const Rows queries = input(q), keys = input(k);
    require(dim > 0 && dim <= kMaxHeadDim && keys.width % dim == 0 && queries.width % keys.width == 0, "bad heads");
    require(scale > 0, "bad scale");
    require(static_cast<int64_t>(packed.size()) / kItemPackedWords / keys.width >= limits().rows &&
                is_aligned(packed.data()),
            "too little room to pack the keys");
    limits().needs_chunks = true;
    program_.add(ItemAttention{queries, keys, input(v, keys.width), output(out, queries.width), dim, scale, may_round,
                               keep(packed).data()});
  }

  void store_latent(const FloatRows& latent, const FloatRows& shared, const ByteRows& blocks, Format format) {
    const Rows k = input(shared), v = input(latent);
    program_.add(StoreKv{k, v, latent_layer(blocks, format, v.width, k.width)});
  }

  void latent_attention(const FloatRows& q, const FloatRows& shared_q, const FloatRows& out, const ByteRows& blocks,
                        Format format, int dim, int shared_dim, float scale, const FloatVector& partials,
                        int first_position) {
    Attention op =
        attention_over(latent_layer(blocks, format, dim, shared_dim), q, out, scale, first_position, partials);
    op.shared_q = input(shared_q, int64_t{op.q.width} / dim * shared_dim);
    program_.add(op);
  }

  void causal_conv(const FloatRows& x, const FloatRows& taps, const FloatRows& out, const ByteRows& window,
                   const std::optional<ByteRows>& log, const OptionalRows& bias, bool silu, int dilation) {
    const Rows tap_rows = to_rows(keep(taps));
    require(taps.shape(1) == x.shape(1) && taps.shape(0) >= 2 && taps.shape(0) <= kMaxConvTaps && dilation > 0,
            "bad taps");
    const int num_taps = static_cast<int>(taps.shape(0));
    program_.add(CausalConv{history(x, (num_taps - 1) * int64_t{dilation}, window, log), tap_rows,
                            input_if(bias, tap_rows.width), output(out, tap_rows.width), num_taps, dilation, silu});
  }

  void earlier(const FloatRows& x, const FloatRows& out, const ByteRows& window, const std::optional<ByteRows>& log) {
    const Rows copies = output(out, out.shape(1));
    require(copies.width % input(x).width == 0, "the positions must fill the row");
    program_.add(Earlier{history(x, copies.width / x.shape(1), window, log), copies});
  }

  void delta_rule(const FloatRows& q, const FloatRows& k, const FloatRows& v, const FloatRows& decay,
                  const FloatRows& beta, const FloatRows& out, int key_dim, const ByteRows& state, Format format,
                  const std::optional<ByteRows>& log, const OptionalRows& skip) {
    const Rows keys = input(k), values = input(v), decays = input(decay);
    require(key_dim > 0 && key_dim <= kMaxHeadDim && keys.width % key_dim == 0, "bad key heads");
    const int key_heads = keys.width / key_dim, heads = input(beta).width, value_dim = values.width / heads;
    require(values.width % heads == 0 && heads % key_heads == 0, "bad value heads");
    require(decays.width == heads || (decays.width == int64_t{heads} * key_dim && !skip), "bad decays");
    require(format == kF32 || format == kBf16, "bad state format");
    program_.add(DeltaRule{input(q, keys.width), keys, values, decays, input(beta, heads), output(out, values.width),
                           input_if(skip, heads), key_heads, heads, key_dim, value_dim, decays.width / heads,
                           slots(state, int64_t{key_dim} * values.width * element_bits(format) / 8), format,
                           log_of(log, int64_t{heads} * (key_dim + value_dim) + decays.width)});
  }

  // A chunk is a tuple of the fields of Python's `Chunk`. A program that needs no chunks takes only `rows`.
  void run(const nb::iterable& chunks, int rows, size_t first, size_t end) {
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
    program_.run(step_, first, end);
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

  void read_chunk(nb::handle fields, std::vector<FloatRows>& embeddings) {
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

  FloatRows read_embeddings(const Chunk& chunk, nb::handle run) {
    const int first = nb::cast<int>(run[0]);
    const auto array = nb::cast<FloatRows>(run[1], false);
    const Rows rows = to_rows(array);
    const int64_t count = array.shape(0);
    require(first >= 0 && first + count <= chunk.rows, "embeddings lie outside their chunk");
    require(embedding_width_ == 0 || rows.width == embedding_width_, "embeddings have the wrong width");
    for (int row = 0; row < count; ++row) step_.embeddings[chunk.first_row + first + row] = rows[row];
    return array;
  }

  void read_rope_positions(const Chunk& chunk, const IntRows& positions) {
    require(static_cast<int64_t>(positions.shape(0)) == chunk.rows && positions.shape(1) == kRopeAxes,
            "positions do not match their chunk");
    for (int i = 0; i < chunk.rows * kRopeAxes; ++i) {
      const int position = positions(i / kRopeAxes, i % kRopeAxes);
      require(position >= 0 && position <= kMaxPosition, "a position is out of range");
      step_.rope_positions[chunk.first_row * kRopeAxes + i] = position;
    }
  }

  // Taking the largest keeps the ends in order, however the ranges overlap.
  void read_bidirectional(const Chunk& chunk, nb::handle range) {
    const int start = nb::cast<int>(range.attr("start")), stop = nb::cast<int>(range.attr("stop"));
    require(stop <= chunk.end(), "bidirectional rows must end within their chunk");
    for (int position = std::max(start, chunk.start); position < stop; ++position) {
      int32_t& end = step_.key_ends[chunk.first_row + position - chunk.start];
      end = std::max(end, stop);
    }
  }

  template <class Array>
  const Array& keep(const Array& array) {
    kept_.emplace_back(array);
    return array;
  }

  Matrix keep(const BoundMatrix& bound) {
    keep(bound.data), keep(bound.input_scales), keep(bound.input_order);
    return bound.in_arithmetic(step_.is_universal);
  }

  // An array of one row is a constant, repeated for every row.
  Rows input(const FloatRows& array, int64_t width = 0) {
    require(array.shape(0) == 1 || static_cast<int64_t>(array.shape(0)) >= limits().rows, "a buffer has too few rows");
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

  static void check_kv_format(Format format) {
    require(format == kF32 || format == kF16 || format == kQ8, "bad KV format");
  }

  Pool pages(const ByteRows& blocks, Format format, int64_t bytes) {
    check_kv_format(format);
    limits().needs_blocks = true;
    return pool(blocks, bytes, limits().blocks);
  }

  KvLayer kv_layer(const ByteRows& entries, Format format, int heads, int dim, int window,
                   const std::optional<RingArgument>& ring) {
    require(heads > 0 && dim > 0 && dim <= kMaxHeadDim, "bad KV heads");
    require(window >= 0 && window <= kMaxPosition, "bad window");
    const int64_t block_bytes = heads * kv_page_bytes(format, dim);
    if (!ring) return {pages(entries, format, block_bytes), format, heads, dim, 0, window};

    check_kv_format(format);
    const auto& [blocks, spill] = *ring;
    // What the ring holds beyond its window, wherever that starts. A block of it keeps chunks' spills apart.
    const int64_t spare_rows = (int64_t{blocks} - 1) * kBlockTokens + 1 - window;
    require(window > 0 && spare_rows >= kBlockTokens, "a ring is too small for its window");
    require(blocks <= static_cast<int64_t>(entries.shape(1)) / block_bytes, "a pool's entries are too small");
    require(
        static_cast<int64_t>(spill.size()) / block_bytes >= limits().rows / kBlockTokens && is_aligned(spill.data()),
        "too little room to spill a ring");
    limits().log_rows = std::min<int64_t>(limits().log_rows, spare_rows);
    return {slots(entries, blocks * block_bytes), format, heads, dim, 0, window, blocks, keep(spill).data()};
  }

  Attention attention_over(const KvLayer& cache, const FloatRows& q, const FloatRows& out, float scale,
                           int first_position, const FloatVector& partials) {
    require(first_position >= 0 && first_position < kBlockTokens, "the first key must lie in the first block");
    require(q.shape(1) % (int64_t{cache.heads} * cache.head_dim) == 0,
            "query heads must be a multiple of the KV heads");
    return {input(q),
            output(out, q.shape(1)),
            cache,
            scale,
            first_position,
            keep(partials).data(),
            static_cast<int64_t>(partials.size())};
  }

  History history(const FloatRows& x, int64_t length, const ByteRows& window, const std::optional<ByteRows>& log) {
    const Rows rows = input(x);
    require(length <= kMaxPosition, "bad window");
    return {rows, static_cast<int>(length), slots(window, 4 * length * rows.width), log_of(log, rows.width)};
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
  int embedding_width_ = 0;  // of the table that rows may replace
  bool running_ = false;     // guarded by the GIL
  std::vector<nb::ndarray<>> kept_;
};

auto array(const char* name) { return nb::arg(name).noconvert(); }
auto optional(const char* name) { return array(name).none() = nb::none(); }

}  // namespace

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

  using P = BoundProgram;
  nb::class_<P>(module, "Program")
      .def(nb::init<Device&, int>(), "device"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("embed", &P::embed, "table"_a, array("out"), "replaceable"_a = false)
      .def("look_up", &P::look_up, array("table"), array("index"), array("out"))
      .def("tokens", &P::tokens, "origin"_a, array("out"))
      .def("ngram_embed", &P::ngram_embed, "table"_a, array("earlier"), array("out"), "end_token"_a, "multipliers"_a,
           "sizes"_a, optional("mapped"))
      .def("matmul", &P::matmul, array("x"), array("projections"),
           "gating"_a = FormulaArgument{Function::kSiluGate, 0, 0})
      .def("head_matmul", &P::head_matmul, array("x"), array("weight"), "heads"_a, array("out"))
      .def("route", &P::route, array("logits"), array("bias").none(), array("out"), "sigmoid"_a, "normalised"_a,
           "gain"_a, "eps"_a = 1e-20f, "groups"_a = 1, "chosen_groups"_a = 1, optional("scales"))
      .def("experts", &P::experts, array("x"), array("routes"), array("weights"), "count"_a, "activation"_a,
           array("hidden"), array("results"), array("order"), array("out"), optional("biases"))
      .def("fetch_experts", &P::fetch_experts, array("routes"), array("stacks"), "check"_a)
      .def("fetch_tokens", &P::fetch_tokens, "tokens_per_part"_a, array("table"), "check"_a)
      .def("mix", &P::mix, array("norm").none(), array("query"), array("values"), array("out"), "eps"_a = 0.f,
           "scale"_a = 1.f)
      .def("repeat", &P::repeat, array("x"), array("out"), optional("factors"))
      .def("group_sum", &P::group_sum, array("x"), array("out"))
      .def("norm", &P::norm, array("x"), array("weight").none(), array("out"), "group"_a, "eps"_a, "gain"_a,
           "clips"_a = false)
      .def("layer_norm", &P::layer_norm, array("x"), array("weight"), array("bias").none(), array("out"), "eps"_a)
      .def("clamp", &P::clamp, array("x"), array("low"), array("high"), array("out"))
      .def("pointwise", &P::pointwise, "function"_a, array("a"), array("b").none(), array("out"), "first"_a = 0.f,
           "second"_a = 0.f)
      .def("position_gain", &P::position_gain, "beta"_a, "period"_a, "stepped"_a, array("out"))
      .def("rope_angles", &P::rope_angles, "frequencies"_a, "gain"_a, array("out"), "shift"_a = 0,
           "axes"_a = std::vector<int>{}, optional("positions"))
      .def("rope", &P::rope, array("x"), array("angles"), array("out"), "head_dim"_a)
      .def("store_kv", &P::store_kv, array("k"), array("v"), array("blocks"), "format"_a, "heads"_a, "head_dim"_a,
           "window"_a = 0, optional("ring"))
      .def("choose_keys", &P::choose_keys, array("q"), array("k"), array("out"), array("blocks"), "format"_a, "group"_a)
      .def("attention", &P::attention, array("q"), array("out"), array("blocks"), "format"_a, "heads"_a, "head_dim"_a,
           "scale"_a, "first_position"_a, array("partials"), "window"_a = 0, optional("ring"), optional("sinks"),
           optional("bias"), optional("chosen"), "bidirectional"_a = false)
      .def("item_attention", &P::item_attention, array("q"), array("k"), array("v"), array("out"), "head_dim"_a,
           "scale"_a, "may_round"_a, array("packed"))
      .def("store_latent", &P::store_latent, array("latent"), array("shared"), array("blocks"), "format"_a)
      .def("latent_attention", &P::latent_attention, array("q"), array("shared_q"), array("out"), array("blocks"),
           "format"_a, "latent_dim"_a, "shared_dim"_a, "scale"_a, array("partials"), "first_position"_a = 0)
      .def("causal_conv", &P::causal_conv, array("x"), array("taps"), array("out"), array("window"),
           array("log").none(), optional("bias"), "silu"_a = true, "dilation"_a = 1)
      .def("earlier", &P::earlier, array("x"), array("out"), array("window"), array("log").none())
      .def("delta_rule", &P::delta_rule, array("q"), array("k"), array("v"), array("decay"), array("beta"),
           array("out"), "key_dim"_a, array("state"), "format"_a, array("log").none(), optional("skip"))
      .def("run", &P::run, "chunks"_a, "rows"_a, "first"_a = 0, "end"_a = SIZE_MAX)
      .def("take_seconds", &P::take_seconds);
}

}  // namespace outrider
