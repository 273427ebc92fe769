// Selection and table lookups for the sets that have no masks or wide permutations.
#pragma once

#include "simd/types.h"

namespace outrider::OUTRIDER_ISA {

OUTRIDER_INLINE Words select_bytes(Words x, Words bits, Words set, Words clear) {
  return Words(Bytes(x & bits) != 0 ? Bytes(set) : Bytes(clear));
}

// AVX2's gathers are slower than this on the many processors whose microcode guards them.
template <int kEntries>
OUTRIDER_INLINE Words look_up(const uint16_t* table, Words indices) {
  Shorts entries{};
  OUTRIDER_UNROLL
  for (int i = 0; i < 2 * kLanes; ++i) entries[i] = table[Shorts(indices)[i]];
  return Words(entries);
}

}  // namespace outrider::OUTRIDER_ISA
