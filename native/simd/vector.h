// The vector layer that kernels are written in: one instruction set's primitives, and what is built from them.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

#include OUTRIDER_ISA_HEADER

namespace outrider::OUTRIDER_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <int N>
using Constant = std::integral_constant<int, N>;

OUTRIDER_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }   // b, if either is NaN
OUTRIDER_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }  // likewise
OUTRIDER_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
OUTRIDER_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this leaves a small number's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
OUTRIDER_INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }
OUTRIDER_INLINE Words nearest_byte(Floats x) { return Words(x + kRounder) & 0xff; }

// The nearest bf16, ties to even.
OUTRIDER_INLINE Floats nearest_bf16(Floats x) {
  const Words bits = Words(x);
  return x == x ? Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : Floats(bits & 0xffff0000);
}

OUTRIDER_INLINE Floats load(const float* from) { return read<Floats>(from); }
OUTRIDER_INLINE void store(float* to, Floats x) { write(to, x); }

OUTRIDER_INLINE void store(Bf16* to, Floats x) {
  write(to, __builtin_convertvector(Words(nearest_bf16(x)) >> 16, Vector<uint16_t>));
}

OUTRIDER_INLINE void store(int8_t* to, Floats x) {
  const auto shorts = __builtin_convertvector(nearest_byte(x), Vector<uint16_t>);
  write(to, __builtin_convertvector(shorts, Vector<uint8_t>));
}

// A whole vector and a row's last few lanes are reached through the same calls, so both get the same arithmetic.
struct Whole {
  template <class T>
  OUTRIDER_INLINE Floats load(const T* from) const {
    return OUTRIDER_ISA::load(from);
  }
  template <class T>
  OUTRIDER_INLINE void store(T* to, Floats x) const {
    OUTRIDER_ISA::store(to, x);
  }
};

struct Tail {
  int lanes;  // the others load as zero

  template <class T>
  Floats load(const T* from) const {
    T padded[kLanes] = {};
    std::memcpy(padded, from, lanes * sizeof(T));
    return OUTRIDER_ISA::load(padded);
  }
  template <class T>
  void store(T* to, Floats x) const {
    T padded[kLanes];
    OUTRIDER_ISA::store(padded, x);
    std::memcpy(to, padded, lanes * sizeof(T));
  }
};

// body(index, lanes) for each vector of `count` values.
template <class Body>
OUTRIDER_INLINE void for_vectors(int count, Body&& body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Tail{count - i});
}

// body(index, vectors, lanes): kVectors vectors at a time while they last, then single ones.
template <int kVectors, class Body>
OUTRIDER_INLINE void for_strips(int count, Body&& body) {
  int i = 0;
  for (; i + kVectors * kLanes <= count; i += kVectors * kLanes) body(i, Constant<kVectors>{}, Whole{});
  for (; i + kLanes <= count; i += kLanes) body(i, Constant<1>{}, Whole{});
  if (i < count) body(i, Constant<1>{}, Tail{count - i});
}

// body(size), with a size from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
OUTRIDER_INLINE void with_constant(int size, Body&& body) {
  if constexpr (kMost > 1) {
    if (size < kMost) return with_constant<kMost - 1>(size, body);
  }
  body(Constant<kMost>{});
}

template <int... kIndex>
OUTRIDER_INLINE Ints lane_numbers(std::integer_sequence<int, kIndex...>) {
  return Ints{kIndex...};
}
OUTRIDER_INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

// Lanes by number, where b's follow a's.
template <int... kIndex>
OUTRIDER_INLINE Floats pick_lanes(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

template <int kDistance, int... kIndex>
OUTRIDER_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kIndex...>) {
  return pick_lanes<(kIndex ^ kDistance)...>(x, x);
}

// Lane i takes the value of lane i ^ kDistance.
template <int kDistance>
OUTRIDER_INLINE Floats swap_lanes(Floats x) {
  return swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance, class Combine, int... kIndex>
OUTRIDER_INLINE Floats fold_lanes(Floats a, Floats b, Combine combine, std::integer_sequence<int, kIndex...>) {
  return combine(pick_lanes<(kIndex & kDistance ? kLanes + kIndex - kDistance : kIndex)...>(a, b),
                 pick_lanes<(kIndex & kDistance ? kLanes + kIndex : kIndex + kDistance)...>(a, b));
}

// Combines lanes i and i ^ kDistance: a's into the lower of the two, and b's into the higher.
template <int kDistance, class Combine>
OUTRIDER_INLINE Floats fold_lanes(Floats a, Floats b, Combine combine) {
  return fold_lanes<kDistance>(a, b, combine, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance = kLanes / 2>
OUTRIDER_INLINE float sum_lanes(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return sum_lanes<kDistance / 2>(x + swap_lanes<kDistance>(x));
}

template <int kDistance = kLanes / 2>
OUTRIDER_INLINE float largest_lane(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return largest_lane<kDistance / 2>(larger(x, swap_lanes<kDistance>(x)));
}

// Lane i of the result is all the lanes of x[i], combined in no promised order. It overwrites x.
template <int kDistance = kLanes / 2, class Combine>
OUTRIDER_INLINE Floats reduce_each(Floats (&x)[kLanes], Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    OUTRIDER_UNROLL
    for (int i = 0; i < kDistance; ++i) x[i] = fold_lanes<kDistance>(x[i], x[i + kDistance], combine);
    return reduce_each<kDistance / 2>(x, combine);
  }
}

// e^x in place, within a few units in the last place. Zero below -87, and capped at e^88; NaN stays NaN.
// Each step waits for the last, so several vectors take them together.
template <int kVectors>
OUTRIDER_INLINE void exponentials(Floats (&x)[kVectors]) {
  Floats shifted[kVectors], rest[kVectors], series[kVectors];
  OUTRIDER_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats capped = smaller(splat(88.f), x[v]);
    shifted[v] = multiply_add(capped, splat(1.44269504f), splat(kRounder));
    const Floats twos = shifted[v] - kRounder;
    // ln 2 in two parts, the first short enough for its product to be exact.
    rest[v] = multiply_add(twos, splat(-1.42860682e-6f), multiply_add(twos, splat(-0.693145752f), capped));
    series[v] = splat(1.f / 5040);
  }
  OUTRIDER_UNROLL
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    OUTRIDER_UNROLL
    for (int v = 0; v < kVectors; ++v) series[v] = multiply_add(series[v], rest[v], splat(term));
  }
  OUTRIDER_UNROLL
  for (int v = 0; v < kVectors; ++v)
    x[v] = x[v] < -87.f ? Floats{} : series[v] * Floats((Words(shifted[v]) + 127) << 23);
}

OUTRIDER_INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentials(one);
  return one[0];
}

OUTRIDER_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

template <int kVectors>
OUTRIDER_INLINE void silus(Floats (&x)[kVectors]) {
  Floats decays[kVectors];
  OUTRIDER_UNROLL
  for (int v = 0; v < kVectors; ++v) decays[v] = -x[v];
  exponentials(decays);
  OUTRIDER_UNROLL
  for (int v = 0; v < kVectors; ++v) x[v] /= 1.f + decays[v];
}

}  // namespace outrider::OUTRIDER_ISA
