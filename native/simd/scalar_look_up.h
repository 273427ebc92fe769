// Table lookups for the sets that have no gather.
#pragma once

#include "simd/types.h"

namespace outrider::OUTRIDER_ISA {

template <int kEntries>
OUTRIDER_INLINE Words look_up(const uint16_t* table, Words indices) {
  Shorts entries{};
  OUTRIDER_UNROLL
  for (int i = 0; i < 2 * kLanes; ++i) entries[i] = table[Shorts(indices)[i]];
  return Words(entries);
}

}  // namespace outrider::OUTRIDER_ISA
