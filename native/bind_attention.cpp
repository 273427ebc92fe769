// The instructions of Program that store keys and values, or attend to them.
#include <algorithm>

#include "bound_program.h"

namespace outrider {
namespace {

using RingArgument = std::tuple<int, ByteVector>;  // its blocks, and the spill

void check_kv_format(Format format) { require(format == kF32 || format == kF16 || format == kQ8, "bad KV format"); }

Pool pages(BoundProgram& program, const ByteRows& blocks, Format format, int64_t bytes) {
  check_kv_format(format);
  program.limits.needs_blocks = true;
  return program.pool(blocks, bytes, program.limits.blocks);
}

KvLayer kv_layer(BoundProgram& program, const ByteRows& entries, Format format, int heads, int dim, int window,
                 const std::optional<RingArgument>& ring) {
  require(heads > 0 && dim > 0 && dim <= kMaxHeadDim, "bad KV heads");
  require(window >= 0 && window <= kMaxPosition, "bad window");
  const int64_t block_bytes = heads * kv_page_bytes(format, dim);
  if (!ring) return {pages(program, entries, format, block_bytes), format, heads, dim, 0, window};

  check_kv_format(format);
  const auto& [blocks, spill] = *ring;
  // What the ring holds beyond its window, wherever that starts. A block of it keeps chunks' spills apart.
  const int64_t spare_rows = (int64_t{blocks} - 1) * kBlockTokens + 1 - window;
  require(window > 0 && spare_rows >= kBlockTokens, "a ring is too small for its window");
  require(blocks <= static_cast<int64_t>(entries.shape(1)) / block_bytes, "a pool's entries are too small");
  require(static_cast<int64_t>(spill.size()) / block_bytes >= program.limits.rows / kBlockTokens &&
              is_aligned(spill.data()),
          "too little room to spill a ring");
  program.limits.log_rows = std::min<int64_t>(program.limits.log_rows, spare_rows);
  return {
      program.slots(entries, blocks * block_bytes), format, heads, dim, 0, window, blocks, program.keep(spill).data()};
}

Attention attention_over(BoundProgram& program, const KvLayer& cache, const FloatRows& q, const FloatRows& out,
                         float scale, int first_position, const FloatVector& partials) {
  require(first_position >= 0 && first_position < kBlockTokens, "the first key must lie in the first block");
  require(q.shape(1) % (int64_t{cache.heads} * cache.head_dim) == 0, "query heads must be a multiple of the KV heads");
  return {program.input(q),
          program.output(out, q.shape(1)),
          cache,
          scale,
          first_position,
          program.keep(partials).data(),
          static_cast<int64_t>(partials.size())};
}

KvLayer latent_layer(BoundProgram& program, const ByteRows& blocks, Format format, int dim, int shared_dim) {
  require(dim > 0 && dim <= kMaxHeadDim && shared_dim > 0 && shared_dim <= kMaxSharedDim, "bad latents");
  return {pages(program, blocks, format, latent_page_bytes(format, dim + shared_dim)), format, 1, dim, shared_dim};
}

void store_kv(BoundProgram& program, const FloatRows& k, const FloatRows& v, const ByteRows& blocks, Format format,
              int heads, int dim, int window, const std::optional<RingArgument>& ring) {
  const KvLayer cache = kv_layer(program, blocks, format, heads, dim, window, ring);
  program.add(StoreKv{program.input(k, int64_t{heads} * dim), program.input(v, int64_t{heads} * dim), cache});
}

void choose_keys(BoundProgram& program, const FloatRows& q, const FloatRows& k, const FloatRows& out,
                 const ByteRows& blocks, Format format, int group) {
  const Rows queries = program.input(q), keys = program.input(k), chosen = program.output(out, out.shape(1));
  require(queries.width % keys.width == 0, "the queries must fill the row");
  require(group > 0 && chosen.width <= kMaxChosenGroups, "bad groups of keys");
  program.add(ChooseKeys{queries, keys, chosen, pages(program, blocks, format, index_page_bytes(format, keys.width)),
                         format, group});
}

// `bias` is the relative values and the table of distances, and `chosen` the groups and the tokens in each.
void attention(BoundProgram& program, const FloatRows& q, const FloatRows& out, const ByteRows& blocks, Format format,
               int heads, int dim, float scale, int first_position, const FloatVector& partials, int window,
               const std::optional<RingArgument>& ring, const OptionalRows& sinks,
               const std::optional<std::array<FloatRows, 2>>& bias,
               const std::optional<std::tuple<FloatRows, int>>& chosen, bool bidirectional) {
  Attention op = attention_over(program, kv_layer(program, blocks, format, heads, dim, window, ring), q, out, scale,
                                first_position, partials);
  const int query_heads = op.q.width / dim;
  op.sinks = program.input_if(sinks, query_heads);
  if (bias) {
    const auto& [relative, distances] = *bias;
    op.distances = to_rows(program.keep(distances));
    require(distances.shape(0) > 0, "an empty table");
    op.relative = program.input(relative, query_heads * distances.shape(0));
  }
  if (chosen) {
    op.chosen = program.input(std::get<0>(*chosen)), op.chosen_group = std::get<1>(*chosen);
    require(op.chosen_group > 0 && window == 0 && first_position == 0, "bad groups of keys");
  }
  require(!bidirectional || !(bias || chosen), "bidirectional attention takes no bias or groups");
  op.is_bidirectional = bidirectional;
  program.add(op);
}

void item_attention(BoundProgram& program, const FloatRows& q, const FloatRows& k, const FloatRows& v,
                    const FloatRows& out, int dim, float scale, bool may_round, const FloatVector& packed) {
  const Rows queries = program.input(q), keys = program.input(k);
  require(dim > 0 && dim <= kMaxHeadDim && keys.width % dim == 0 && queries.width % keys.width == 0, "bad heads");
  require(scale > 0, "bad scale");
  require(static_cast<int64_t>(packed.size()) / kItemPackedWords / keys.width >= program.limits.rows &&
              is_aligned(packed.data()),
          "too little room to pack the keys");
  program.limits.needs_chunks = true;
  program.add(ItemAttention{queries, keys, program.input(v, keys.width), program.output(out, queries.width), dim, scale,
                            may_round, program.keep(packed).data()});
}

void store_latent(BoundProgram& program, const FloatRows& latent, const FloatRows& shared, const ByteRows& blocks,
                  Format format) {
  const Rows k = program.input(shared), v = program.input(latent);
  program.add(StoreKv{k, v, latent_layer(program, blocks, format, v.width, k.width)});
}

void latent_attention(BoundProgram& program, const FloatRows& q, const FloatRows& shared_q, const FloatRows& out,
                      const ByteRows& blocks, Format format, int dim, int shared_dim, float scale,
                      const FloatVector& partials, int first_position) {
  Attention op = attention_over(program, latent_layer(program, blocks, format, dim, shared_dim), q, out, scale,
                                first_position, partials);
  op.shared_q = program.input(shared_q, int64_t{op.q.width} / dim * shared_dim);
  program.add(op);
}

}  // namespace

void bind_attention(nb::class_<BoundProgram>& program) {
  program
      .def("store_kv", store_kv, exact("k"), exact("v"), exact("blocks"), "format"_a, "heads"_a, "head_dim"_a,
           "window"_a = 0, exact_or_none("ring"))
      .def("choose_keys", choose_keys, exact("q"), exact("k"), exact("out"), exact("blocks"), "format"_a, "group"_a)
      .def("attention", attention, exact("q"), exact("out"), exact("blocks"), "format"_a, "heads"_a, "head_dim"_a,
           "scale"_a, "first_position"_a, exact("partials"), "window"_a = 0, exact_or_none("ring"),
           exact_or_none("sinks"), exact_or_none("bias"), exact_or_none("chosen"), "bidirectional"_a = false)
      .def("item_attention", item_attention, exact("q"), exact("k"), exact("v"), exact("out"), "head_dim"_a, "scale"_a,
           "may_round"_a, exact("packed"))
      .def("store_latent", store_latent, exact("latent"), exact("shared"), exact("blocks"), "format"_a)
      .def("latent_attention", latent_attention, exact("q"), exact("shared_q"), exact("out"), exact("blocks"),
           "format"_a, "latent_dim"_a, "shared_dim"_a, "scale"_a, exact("partials"), "first_position"_a = 0);
}

}  // namespace outrider
