// The embedding lookup. It reads a packed matrix, so that a tied LM head needs no second copy.
#pragma once

#include "kernels/decoders.h"
#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

// One output's weights in block `index` of a panel, or of an unpacked run.
template <class L>
void read_weights(const Matrix& table, const uint8_t* panel, int output, int index, float (&out)[kBlockInputs]) {
  const uint8_t *block = panel + L::block_at(index), *factors = panel + L::factors_at(index);
  const int vector = output % kPanelOutputs / kLanes, lane = output % kLanes;
  if constexpr (L::kQuantised) {
    const int offset = loaded_offset(table.format);
    OUTRIDER_ROLLED
    for (int group = 0; group < kGroups; ++group) {
      const int part = group * L::kParts / kGroups;
      const uint32_t bytes = L::load_group(block, group, vector)[lane];
      const float scale = L::load_scales(block, factors, vector, part)[lane];
      const float minimum = L::kMinima ? L::load_minima(block, factors, vector, part)[lane] : 0;
      for (int i = 0; i < 4; ++i) out[4 * group + i] = static_cast<int8_t>((bytes >> 8 * i) - offset) * scale - minimum;
    }
    if (is_ggml(table.format)) return;
    Floats x[kBlockVectors];
    for (int v = 0; v < kBlockVectors; ++v) x[v] = load(out + v * kLanes) * (1.f / kBlockInputs);
    rotate_block(x, table.is_universal);
    std::memcpy(out, x, sizeof x);
  } else {
    const auto* elements = reinterpret_cast<const typename L::Element*>(block) + vector * kLanes;
    OUTRIDER_ROLLED
    for (int i = 0; i < kBlockInputs; ++i) out[i] = load(elements + i * kPanelOutputs)[lane];
  }
}

template <class L>
void read_row(const Matrix& table, int output, float* out) {
  const uint8_t* panel = panel_of(table, output);
  const int blocks = ceil_div(table.in_features, kBlockInputs);
  UnpackedBlock unpacked[kSuperBlocks];
  for (int index = 0, first = 0; index < blocks; ++index, first += kBlockInputs) {
    float values[kBlockInputs];
    if constexpr (L::kIsUnpacked) {
      if (index % kSuperBlocks == 0)
        decoder_of(table.format)(panel + kPanelOutputs * output_bytes(table.format, first),
                                 std::min(kSuperBlocks, blocks - index), table.grid, {0, 0}, unpacked);
      read_weights<L>(table, reinterpret_cast<const uint8_t*>(unpacked), output, index % kSuperBlocks, values);
    } else {
      read_weights<L>(table, panel, output, index, values);
    }
    std::copy_n(values, std::min(kBlockInputs, table.in_features - first), out + first);
  }
}

__attribute__((noinline)) inline void look_up_row(const Matrix& table, int output, float* out) {
  with_layout(table.format, [&](auto layout) { read_row<decltype(layout)>(table, output, out); });
}

inline void execute(const Embed& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    if (op.is_replaceable && step.embeddings[row]) std::copy_n(step.embeddings[row], op.out.width, op.out[row]);
    else look_up_row(op.table, step.tokens[row], op.out[row]);
  });
}

inline void execute(const LookUp& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    const double index = *op.index[row];
    const int nearest_row = index > 0 ? static_cast<int>(std::min(index, op.table_rows - 1.0)) : 0;
    std::copy_n(op.table[nearest_row], op.out.width, op.out[row]);
  });
}

inline void execute(const Tokens& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, 1, [&](int row) { *op.out[row] = int64_t{step.tokens[row]} - op.origin; });
}

inline void execute(const NgramEmbed& op, const Step& step, Worker& worker) {
  parallel_for_rows(worker, step.rows, op.out.width, [&](int row) {
    for (int head = 0; head < op.heads(); ++head)
      look_up_row(op.table, op.table_row(step.tokens[row], row, head), op.out[row] + head * op.table.in_features);
  });
}

}  // namespace outrider::OUTRIDER_ISA
