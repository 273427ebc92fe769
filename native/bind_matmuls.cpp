// The instructions of Program that read packed weights: embeddings, matmuls and experts.
#include <algorithm>

#include "bound_program.h"
#include "fetch.h"

namespace outrider {
namespace {

using StagedArgument = std::tuple<BoundMatrix, ByteVector>;
using ProjectionArgument =
    std::tuple<StagedArgument, std::optional<StagedArgument>, std::optional<FloatRows>, FloatRows>;
using MappedArgument = std::tuple<ByteVector, int64_t>;  // a weight, and the bytes of each part
using FormulaArgument = std::tuple<Function, float, float>;
using NgramFetchArgument = std::tuple<int, MappedArgument, Fetch::Check>;  // as fetch_tokens takes them

Formula formula_of(const FormulaArgument& argument) {
  return {std::get<0>(argument), std::get<1>(argument), std::get<2>(argument)};
}

bool is_staged_alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.input_scales == b.input_scales && a.input_order == b.input_order;
}

StagedMatrix staged(BoundProgram& program, const StagedArgument& argument, int64_t inputs_per_row) {
  const auto& [bound, place] = argument;
  const StagedMatrix matrix{program.keep(bound), program.keep(place).data()};
  const int64_t inputs = program.limits.rows * inputs_per_row;
  require(inputs <= INT_MAX && is_aligned(matrix.staged) &&
              static_cast<int64_t>(place.size()) >= inputs * staged_row_bytes(matrix.format, matrix.in_features),
          "too little room to stage an input");
  return matrix;
}

Stack stack(BoundProgram& program, const StagedArgument& argument, int size, int64_t member_outputs,
            int inputs_per_row) {
  const Stack matrices{staged(program, argument, inputs_per_row), size, static_cast<int>(member_outputs)};
  require(size > 0 && matrices.out_features == size * ceil_div(member_outputs, kColumnGroup) * kColumnGroup,
          "a stack does not match its output");
  return matrices;
}

StagedMatrix staged(BoundProgram& program, Matmul& op, const StagedArgument& argument) {
  const StagedMatrix matrix = staged(program, argument, 1);
  require(matrix.in_features == op.x.width, "a matrix does not match its input");
  const auto twin = std::find_if(op.stagings.begin(), op.stagings.end(),
                                 [&](const StagedMatrix& other) { return other.staged == matrix.staged; });
  if (twin == op.stagings.end()) op.stagings.push_back(matrix);
  else require(is_staged_alike(*twin, matrix), "unequal staged forms");
  return matrix;
}

Fetch fetch_of(BoundProgram& program, const std::vector<MappedArgument>& arguments, const Fetch::Check& check) {
  std::vector<MappedWeight> weights;
  for (const auto& [data, part_bytes] : arguments)
    weights.push_back({program.keep(data).data(), static_cast<int64_t>(data.size()), part_bytes});
  return Fetch(std::move(weights), check);
}

void embed(BoundProgram& program, const BoundMatrix& table, const FloatRows& out, bool replaceable) {
  require(!table.matrix.input_scales && !table.matrix.input_order, "an embedding must have plain columns");
  program.limits.tokens = std::min(program.limits.tokens, table.matrix.out_features);
  program.limits.needs_chunks = true;
  require(!replaceable || program.embedding_width == 0, "only one embedding may be replaced");
  if (replaceable) program.embedding_width = table.matrix.in_features;
  program.add(Embed{program.keep(table), program.output(out, table.matrix.in_features), replaceable});
}

void ngram_embed(BoundProgram& program, const BoundMatrix& table, const FloatRows& earlier, const FloatRows& out,
                 int end_token, const std::vector<uint64_t>& multipliers, const std::vector<int>& sizes,
                 const std::optional<NgramFetchArgument>& mapped) {
  require(!table.matrix.input_scales && !table.matrix.input_order, "an embedding must have plain columns");
  NgramEmbed op{program.keep(table),
                program.input(earlier),
                program.output(out, sizes.size() * table.matrix.in_features),
                end_token,
                multipliers,
                {0}};
  require(multipliers.size() == earlier.shape(1) + 1 && sizes.size() % earlier.shape(1) == 0, "bad n-grams");
  for (const int size : sizes) {
    require(size > 0 && size <= table.matrix.out_features - op.first_rows.back(), "the heads do not fit the table");
    op.first_rows.push_back(op.first_rows.back() + size);
  }
  program.limits.needs_chunks = true;
  if (mapped) {
    const int rows_per_part = std::get<0>(*mapped);
    require(rows_per_part > 0, "an empty part");
    program.pause([fetch = fetch_of(program, {std::get<1>(*mapped)}, std::get<2>(*mapped)), op,
                   rows_per_part](const Step& step) mutable { fetch.fetch_ngrams(op, step, rows_per_part); });
  }
  program.add(std::move(op));
}

void matmul(BoundProgram& program, const FloatRows& x, const std::vector<ProjectionArgument>& projections,
            const FormulaArgument& gating) {
  Matmul op{program.input(x), {}, {}};
  for (const auto& [weight, gate, addend, out] : projections) {
    Projection projection{
        staged(program, op, weight), gate ? staged(program, op, *gate) : StagedMatrix{}, {}, {}, formula_of(gating)};
    const int width = projection.weight.out_features;
    require(!gate || projection.gate.out_features == width, "a gate must match its projection");
    projection.addend = addend ? program.input(*addend, width) : Rows{};
    projection.out = program.output(out, width);
    op.projections.push_back(projection);
  }
  require(!projections.empty(), "a matmul needs a projection");
  program.add(std::move(op));
}

void head_matmul(BoundProgram& program, const FloatRows& x, const StagedArgument& weight, int heads,
                 const FloatRows& out) {
  const Stack matrices = stack(program, weight, heads, heads > 0 ? out.shape(1) / heads : 0, heads);
  program.add(HeadMatmul{program.input(x, int64_t{heads} * matrices.in_features),
                         program.output(out, heads * matrices.member_outputs), matrices});
}

void route(BoundProgram& program, const FloatRows& logits, const OptionalRows& bias, const FloatRows& out, bool sigmoid,
           bool normalised, float gain, float eps, int groups, int chosen_groups, const OptionalRows& scales) {
  const Rows rows = program.input(logits), routes = program.output(out, out.shape(1));
  require(rows.width <= kMaxExperts && routes.width % 2 == 0 && routes.width / 2 <= rows.width, "bad routes");
  require(chosen_groups > 0 && chosen_groups <= groups && rows.width % groups == 0 &&
              (groups == chosen_groups || groups < rows.width) &&
              routes.width / 2 <= rows.width / groups * chosen_groups,
          "bad groups of experts");
  program.add(Route{rows, program.input_if(bias, rows.width), program.input_if(scales, rows.width), routes, sigmoid,
                    normalised, gain, eps, groups, chosen_groups});
}

// `weights` are gate, up and down, or only the last two. `hidden` and `results` have a row for each choice of each
// row, and `order` four int32 for each, and one more.
void experts(BoundProgram& program, const FloatRows& x, const FloatRows& routes,
             const std::vector<StagedArgument>& weights, int count, const FormulaArgument& activation,
             const FloatRows& hidden, const FloatRows& results, const ByteVector& order, const FloatRows& out,
             const std::optional<std::array<FloatRows, 2>>& biases) {
  const int chosen = program.input(routes).width / 2;
  const int64_t visits = int64_t{program.limits.rows} * chosen;
  const bool is_gated = weights.size() == 3;
  require(chosen > 0 && count <= kMaxExperts && (is_gated || (weights.size() == 2 && !biases)), "bad experts");
  require(static_cast<int64_t>(std::min(hidden.shape(0), results.shape(0))) >= visits &&
              static_cast<int64_t>(order.size()) >= 4 * (4 * visits + 1) && is_aligned(order.data()),
          "too little room for the experts");
  const Stack gate = is_gated ? stack(program, weights[0], count, hidden.shape(1), chosen) : Stack{};
  const Stack up = stack(program, weights[is_gated], count, hidden.shape(1), chosen);
  const Stack down = stack(program, weights.back(), count, out.shape(1), chosen);
  require(!is_gated || (up.in_features == gate.in_features && (up.staged != gate.staged || is_staged_alike(up, gate))),
          "unequal staged forms");
  const Rows inner = biases ? program.table((*biases)[0], count, 2 * hidden.shape(1)) : Rows{};
  const Rows outer = biases ? program.table((*biases)[1], count, out.shape(1)) : Rows{};
  auto* numbers = reinterpret_cast<int32_t*>(program.keep(order).data());
  program.add(Experts{program.input(x, up.in_features), program.input(routes, 2 * chosen),
                      program.output(out, out.shape(1)), gate, up, down, formula_of(activation), inner, outer,
                      program.output(hidden, down.in_features), program.output(results, out.shape(1)), numbers,
                      numbers + visits, reinterpret_cast<ExpertGroup*>(numbers + visits + 1)});
}

// `check` gets the GIL.
void fetch_experts(BoundProgram& program, const FloatRows& routes, const std::vector<MappedArgument>& stacks,
                   const Fetch::Check& check) {
  program.pause([fetch = fetch_of(program, stacks, check), chosen = program.input(routes)](const Step& step) mutable {
    fetch.fetch_experts(chosen, step.rows);
  });
}

void fetch_tokens(BoundProgram& program, int tokens_per_part, const MappedArgument& table, const Fetch::Check& check) {
  require(tokens_per_part > 0, "an empty part");
  program.pause([fetch = fetch_of(program, {table}, check), tokens_per_part](const Step& step) mutable {
    fetch.fetch_tokens(step, tokens_per_part);
  });
}

}  // namespace

void bind_matmuls(nb::class_<BoundProgram>& program) {
  program.def("embed", embed, "table"_a, exact("out"), "replaceable"_a = false)
      .def("ngram_embed", ngram_embed, "table"_a, exact("earlier"), exact("out"), "end_token"_a, "multipliers"_a,
           "sizes"_a, exact_or_none("mapped"))
      .def("matmul", matmul, exact("x"), exact("projections"), "gating"_a = FormulaArgument{Function::kSiluGate, 0, 0})
      .def("head_matmul", head_matmul, exact("x"), exact("weight"), "heads"_a, exact("out"))
      .def("route", route, exact("logits"), exact("bias").none(), exact("out"), "sigmoid"_a, "normalised"_a, "gain"_a,
           "eps"_a = 1e-20f, "groups"_a = 1, "chosen_groups"_a = 1, exact_or_none("scales"))
      .def("experts", experts, exact("x"), exact("routes"), exact("weights"), "count"_a, "activation"_a,
           exact("hidden"), exact("results"), exact("order"), exact("out"), exact_or_none("biases"))
      .def("fetch_experts", fetch_experts, exact("routes"), exact("stacks"), "check"_a)
      .def("fetch_tokens", fetch_tokens, "tokens_per_part"_a, exact("table"), "check"_a);
}

}  // namespace outrider
