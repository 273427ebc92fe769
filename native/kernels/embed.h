// The embedding lookup. It reads a packed matrix, so that a tied LM head needs no second copy.
#pragma once

#include "kernels/panels.h"
#include "kernels/rowwise.h"

namespace outrider::OUTRIDER_ISA {

template <class L>
void unpack_block(const Matrix& table, int output, int index, float (&out)[kBlockInputs]) {
  const uint8_t *panel = L::panel(table, output / kPanelOutputs), *block = panel + L::block_at(index);
  const int vector = output % kPanelOutputs / kLanes, lane = output % kLanes;
  if constexpr (L::kQuantised) {
    const auto scale_in = [&](int row) {
      return L::load_scales(block, panel + L::factors_at(index), vector, row)[lane];
    };
    const float scales[] = {scale_in(0), scale_in(1)};
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t bytes = L::load_group(block, group, vector)[lane];
      const float scale = scales[group * L::kParts / kGroups], minimum = L::kMinima ? scales[1] : 0;
      for (int i = 0; i < 4; ++i)
        out[4 * group + i] = static_cast<int8_t>((bytes >> 8 * i) - L::kOffset) * scale - minimum;
    }
    if (is_ggml(table.format)) return;
    Floats x[kBlockVectors];
    for (int v = 0; v < kBlockVectors; ++v) x[v] = load(out + v * kLanes) * (1.f / kBlockInputs);
    rotate_block(x);
    std::memcpy(out, x, sizeof x);
  } else {
    const auto* elements = reinterpret_cast<const typename L::Element*>(block) + vector * kLanes;
    for (int i = 0; i < kBlockInputs; ++i) out[i] = load(elements + i * kPanelOutputs)[lane];
  }
}

inline void execute(const Embed& op, const Step& step, Worker& worker) {
  const Matrix& table = op.table;
  with_layout(table.format, [&](auto layout) {
    using L = decltype(layout);
    parallel_for_rows(worker, step.rows, table.in_features, [&](int row) {
      const int token = step.tokens[row];
      for (int first = 0; first < table.in_features; first += kBlockInputs) {
        float values[kBlockInputs];
        unpack_block<L>(table, token, first / kBlockInputs, values);
        std::copy_n(values, std::min(kBlockInputs, table.in_features - first), op.out[row] + first);
      }
    });
  });
}

}  // namespace outrider::OUTRIDER_ISA
