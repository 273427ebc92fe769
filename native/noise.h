// The hash behind sampling's noise, for one token or a vector of them.
#pragma once

#include <cstdint>

namespace outrider {

// A token's random bits are mix(key + (token + 1) * kNoiseStride).
constexpr uint64_t kNoiseStride = 0x9e3779b97f4a7c15;

// The finaliser of SplitMix64.
template <class Bits>
inline __attribute__((always_inline)) Bits mix(Bits x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace outrider
