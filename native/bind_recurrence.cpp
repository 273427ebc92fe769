// The instructions of Program whose state is in a slot: convolutions and the delta rule.
#include <algorithm>

#include "bound_program.h"

namespace outrider {
namespace {

Log log_of(BoundProgram& program, const std::optional<ByteRows>& array, int64_t row_floats) {
  const int rows = array ? static_cast<int>(array->shape(1) / (4 * row_floats)) : 0;
  program.limits.log_rows = std::min(program.limits.log_rows, rows);
  return {array ? program.slots(*array, 4 * row_floats) : Pool{}, rows, row_floats};
}

History history(BoundProgram& program, const FloatRows& x, int64_t length, const ByteRows& window,
                const std::optional<ByteRows>& log) {
  const Rows rows = program.input(x);
  require(length <= kMaxPosition, "bad window");
  return {rows, static_cast<int>(length), program.slots(window, 4 * length * rows.width),
          log_of(program, log, rows.width)};
}

void causal_conv(BoundProgram& program, const FloatRows& x, const FloatRows& taps, const FloatRows& out,
                 const ByteRows& window, const std::optional<ByteRows>& log, const OptionalRows& bias, bool silu,
                 int dilation) {
  const Rows tap_rows = to_rows(program.keep(taps));
  require(taps.shape(1) == x.shape(1) && taps.shape(0) >= 2 && taps.shape(0) <= kMaxConvTaps && dilation > 0,
          "bad taps");
  const int num_taps = static_cast<int>(taps.shape(0));
  program.add(CausalConv{history(program, x, (num_taps - 1) * int64_t{dilation}, window, log), tap_rows,
                         program.input_if(bias, tap_rows.width), program.output(out, tap_rows.width), num_taps,
                         dilation, silu});
}

void earlier(BoundProgram& program, const FloatRows& x, const FloatRows& out, const ByteRows& window,
             const std::optional<ByteRows>& log) {
  const Rows copies = program.output(out, out.shape(1));
  require(copies.width % program.input(x).width == 0, "the positions must fill the row");
  program.add(Earlier{history(program, x, copies.width / x.shape(1), window, log), copies});
}

void delta_rule(BoundProgram& program, const FloatRows& q, const FloatRows& k, const FloatRows& v,
                const FloatRows& decay, const FloatRows& beta, const FloatRows& out, int key_dim, const ByteRows& state,
                Format format, const std::optional<ByteRows>& log, const OptionalRows& skip) {
  const Rows keys = program.input(k), values = program.input(v), decays = program.input(decay);
  require(key_dim > 0 && key_dim <= kMaxHeadDim && keys.width % key_dim == 0, "bad key heads");
  const int key_heads = keys.width / key_dim, heads = program.input(beta).width, value_dim = values.width / heads;
  require(values.width % heads == 0 && heads % key_heads == 0, "bad value heads");
  require(decays.width == heads || (decays.width == int64_t{heads} * key_dim && !skip), "bad decays");
  require(format == kF32 || format == kBf16, "bad state format");
  program.add(DeltaRule{program.input(q, keys.width), keys, values, decays, program.input(beta, heads),
                        program.output(out, values.width), program.input_if(skip, heads), key_heads, heads, key_dim,
                        value_dim, decays.width / heads,
                        program.slots(state, int64_t{key_dim} * values.width * element_bits(format) / 8), format,
                        log_of(program, log, int64_t{heads} * (key_dim + value_dim) + decays.width)});
}

}  // namespace

void bind_recurrence(nb::class_<BoundProgram>& program) {
  program
      .def("causal_conv", causal_conv, exact("x"), exact("taps"), exact("out"), exact("window"), exact("log").none(),
           exact_or_none("bias"), "silu"_a = true, "dilation"_a = 1)
      .def("earlier", earlier, exact("x"), exact("out"), exact("window"), exact("log").none())
      .def("delta_rule", delta_rule, exact("q"), exact("k"), exact("v"), exact("decay"), exact("beta"), exact("out"),
           "key_dim"_a, exact("state"), "format"_a, exact("log").none(), exact_or_none("skip"));
}

}  // namespace outrider
