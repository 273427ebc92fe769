// The functions that work value by value. They are compiled once, for all the kernels that end in one.
#pragma once

#include <cmath>

#include "instructions.h"
#include "simd/vector.h"

namespace outrider::OUTRIDER_ISA {

// max(x, 0) + log(1 + u), with u = e^-|x|. That logarithm is 2 atanh(u / (2 + u)), whose series is short.
OUTRIDER_INLINE Floats softplus(Floats x) {
  const Floats u = exponential(-magnitude(x)), z = u / (2.f + u);
  Floats series = splat(2.f / 15);
  OUTRIDER_UNROLL
  for (const float term : {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = multiply_add(series, z * z, splat(term));
  return multiply_add(series, z, larger(x, Floats{}));
}

OUTRIDER_INLINE Floats capped(Floats x, float cap) {
  if (cap == 0) return x;
  return multiply_add(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap));
}

// (1 + tanh(u)) / 2 is sigmoid(2 u).
OUTRIDER_INLINE Floats gelu(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  return x / (1.f + exponential(-x * multiply_add(x * x, splat(kCubic), splat(kLinear))));
}

// max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2, with erfc as a polynomial to the power of -16 (Abramowitz and
// Stegun, 7.1.28).
OUTRIDER_INLINE Floats exact_gelu(Floats x) {
  const Floats size = magnitude(x), z = size * 0.707106781f;
  Floats series = splat(0.0000430638f);
  OUTRIDER_UNROLL
  for (const float term : {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1.f})
    series = multiply_add(series, z, splat(term));
  OUTRIDER_UNROLL
  for (int squaring = 0; squaring < 4; ++squaring) series *= series;
  return multiply_add(size / series, splat(-0.5f), larger(x, Floats{}));
}

// It keeps a NaN.
OUTRIDER_INLINE Floats clamped(Floats x, float low, float high) { return smaller(splat(high), larger(splat(low), x)); }

OUTRIDER_INLINE Floats signed_root(Floats x, float floor) {
  Floats root = larger(splat(floor), magnitude(x));
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = std::sqrt(root[lane]);
  return x == 0.f ? x : x < 0.f ? -root : root;
}

// `out` may be one of the inputs. A function of one value ignores `b`, which must still be readable.
__attribute__((noinline)) inline void apply_formula(const Formula& formula, const float* as, const float* bs,
                                                    float* out, int count) {
  const float first = formula.first, second = formula.second;
  const auto each = [&](auto function) OUTRIDER_LAMBDA {
    for_vectors(count,
                [&](int i, auto lanes) { lanes.store(out + i, function(lanes.load(as + i), lanes.load(bs + i))); });
  };
  // The commonest by far, so it is worth the code to take several vectors at once.
  const auto each_silu = [&](bool is_gate) OUTRIDER_LAMBDA {
    for_strips<4>(count, [&](int i, auto vectors, auto lanes) OUTRIDER_LAMBDA {
      Floats x[vectors.value];
      OUTRIDER_UNROLL
      for (int v = 0; v < vectors.value; ++v) x[v] = lanes.load(as + i + v * kLanes);
      silus(x);
      OUTRIDER_UNROLL
      for (int v = 0; v < vectors.value; ++v)
        lanes.store(out + i + v * kLanes, is_gate ? x[v] * lanes.load(bs + i + v * kLanes) : x[v]);
    });
  };
  switch (formula.function) {
    case Function::kCopy:
      return each([](Floats a, Floats) { return a; });
    case Function::kAdd:
      return each([](Floats a, Floats b) { return a + b; });
    case Function::kMultiply:
      return each([](Floats a, Floats b) { return a * b; });
    case Function::kAffine:
      return each([=](Floats a, Floats) { return a * first + second; });
    case Function::kSigmoid:
      return each([](Floats a, Floats) { return sigmoid(a); });
    case Function::kSilu:
    case Function::kSiluGate:
      return each_silu(formula.function == Function::kSiluGate);
    case Function::kSquaredRelu:
      return each([](Floats a, Floats) { return a < 0.f ? Floats{} : a * a; });
    case Function::kSoftCap:
      return each([=](Floats a, Floats) { return capped(a, first); });
    case Function::kSoftplus:
      return each([=](Floats a, Floats) { return clamped(softplus(a), first, second); });
    case Function::kSignedRoot:
      return each([=](Floats a, Floats) { return signed_root(a, first); });
    case Function::kSigmoidGate:
      return each([](Floats a, Floats b) { return sigmoid(a) * b; });
    case Function::kGeluGate:
      return each([](Floats a, Floats b) { return gelu(a) * b; });
    case Function::kClampedSwiglu:
      return each([=](Floats a, Floats b) {
        const Floats gate = smaller(splat(second), a);
        return gate / (1.f + exponential(gate * -first)) * (clamped(b, -second, second) + 1.f);
      });
    case Function::kSitu:
      return each([=](Floats a, Floats b) { return capped(a, first) / (1.f + exponential(-a)) * capped(b, second); });
    case Function::kDecay:
      return each([](Floats a, Floats b) { return exponential(a * b); });
    case Function::kSoftplusDecay:
      return each([](Floats a, Floats b) { return exponential(softplus(a) * b); });
    case Function::kBoundedDecay:
      return each([=](Floats a, Floats b) { return exponential(first * sigmoid(-a * b)); });
    case Function::kGelu:
      return each([](Floats a, Floats) { return gelu(a); });
    case Function::kExactGelu:
      return each([](Floats a, Floats) { return exact_gelu(a); });
  }
}

OUTRIDER_INLINE float* floats_of(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

}  // namespace outrider::OUTRIDER_ISA
