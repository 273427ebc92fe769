// The instructions of Program that work on each row alone.
#include "bound_program.h"

namespace outrider {
namespace {

void look_up(BoundProgram& program, const FloatRows& rows, const FloatRows& index, const FloatRows& out) {
  require(rows.shape(0) > 0 && rows.shape(0) <= INT_MAX, "bad table");
  program.add(LookUp{to_rows(program.keep(rows)), program.input(index, 1), program.output(out, rows.shape(1)),
                     static_cast<int>(rows.shape(0))});
}

void tokens(BoundProgram& program, int origin, const FloatRows& out) {
  program.limits.needs_chunks = true;
  program.add(Tokens{program.output(out, 1), origin});
}

void mix(BoundProgram& program, const OptionalRows& norm, const FloatRows& query, const std::vector<FloatRows>& values,
         const FloatRows& out, float eps, float scale) {
  const int64_t width = out.shape(1);
  Mix op{program.input_if(norm, width), program.input(query, width), program.output(out, width), {}, eps, scale};
  for (const FloatRows& value : values) op.values.push_back(program.input(value, width));
  program.add(std::move(op));
}

void repeat(BoundProgram& program, const FloatRows& x, const FloatRows& out, const OptionalRows& factors) {
  const Repeat op{program.input(x), program.input_if(factors, out.shape(1)), program.output(out, out.shape(1))};
  require(op.out.width % op.x.width == 0, "the repeats must fill the row");
  program.add(op);
}

void group_sum(BoundProgram& program, const FloatRows& x, const FloatRows& out) {
  const GroupSum op{program.input(x), program.output(out, out.shape(1))};
  require(op.x.width % op.out.width == 0, "a sum's groups must fill the row");
  program.add(op);
}

void norm(BoundProgram& program, const FloatRows& x, const OptionalRows& weight, const FloatRows& out, int group,
          float eps, float gain, bool clips) {
  const Rows rows = program.input(x);
  require(group > 0 && rows.width % group == 0, "a norm's groups must fill the row");
  const int weights = weight && weight->shape(1) == x.shape(1) ? rows.width : group;
  program.add(Norm{rows, program.input_if(weight, weights), program.output(out, rows.width), group, eps, gain, clips});
}

void layer_norm(BoundProgram& program, const FloatRows& x, const FloatRows& weight, const OptionalRows& bias,
                const FloatRows& out, float eps) {
  const Rows rows = program.input(x);
  program.add(LayerNorm{rows, program.input(weight, rows.width), program.input_if(bias, rows.width),
                        program.output(out, rows.width), eps});
}

void clamp(BoundProgram& program, const FloatRows& x, const FloatRows& low, const FloatRows& high,
           const FloatRows& out) {
  program.add(Clamp{program.input(x), program.input(low, 1), program.input(high, 1), program.output(out, x.shape(1))});
}

void pointwise(BoundProgram& program, Function function, const FloatRows& a, const OptionalRows& b,
               const FloatRows& out, float first, float second) {
  const Rows rows = program.input(a);
  program.add(
      Pointwise{{function, first, second}, rows, program.input_if(b, rows.width), program.output(out, rows.width)});
}

void position_gain(BoundProgram& program, float beta, int period, bool stepped, const FloatRows& out) {
  require(period > 0, "an empty period");
  program.limits.needs_chunks = true;
  program.add(PositionGain{program.output(out, 1), beta, period, stepped});
}

void rope_angles(BoundProgram& program, const std::vector<float>& frequencies, float gain, const FloatRows& out,
                 int shift, std::vector<int> axes, const OptionalRows& positions) {
  const Rows given = program.input_if(positions, 0);
  if (axes.empty()) axes.resize(frequencies.size());
  require(axes.size() == frequencies.size(), "each frequency needs an axis");
  for (const int axis : axes) require(axis >= 0 && axis < (positions ? given.width : kRopeAxes), "no such axis");
  program.limits.needs_chunks = true;
  program.add(
      RopeAngles{frequencies, program.output(out, 2 * frequencies.size()), gain, shift, std::move(axes), given});
}

void rope(BoundProgram& program, const FloatRows& x, const FloatRows& angles, const FloatRows& out, int head_dim) {
  const Rope op{program.input(x), program.input(angles), program.output(out, x.shape(1)), head_dim};
  require(op.angles.width <= head_dim && op.x.width % head_dim == 0, "RoPE's heads do not fit");
  program.add(op);
}

}  // namespace

void bind_rowwise(nb::class_<BoundProgram>& program) {
  program.def("look_up", look_up, exact("table"), exact("index"), exact("out"))
      .def("tokens", tokens, "origin"_a, exact("out"))
      .def("mix", mix, exact("norm").none(), exact("query"), exact("values"), exact("out"), "eps"_a = 0.f,
           "scale"_a = 1.f)
      .def("repeat", repeat, exact("x"), exact("out"), exact_or_none("factors"))
      .def("group_sum", group_sum, exact("x"), exact("out"))
      .def("norm", norm, exact("x"), exact("weight").none(), exact("out"), "group"_a, "eps"_a, "gain"_a,
           "clips"_a = false)
      .def("layer_norm", layer_norm, exact("x"), exact("weight"), exact("bias").none(), exact("out"), "eps"_a)
      .def("clamp", clamp, exact("x"), exact("low"), exact("high"), exact("out"))
      .def("pointwise", pointwise, "function"_a, exact("a"), exact("b").none(), exact("out"), "first"_a = 0.f,
           "second"_a = 0.f)
      .def("position_gain", position_gain, "beta"_a, "period"_a, "stepped"_a, exact("out"))
      .def("rope_angles", rope_angles, "frequencies"_a, "gain"_a, exact("out"), "shift"_a = 0,
           "axes"_a = std::vector<int>{}, exact_or_none("positions"))
      .def("rope", rope, exact("x"), exact("angles"), exact("out"), "head_dim"_a);
}

}  // namespace outrider
