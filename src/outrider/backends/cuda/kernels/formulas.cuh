// The functions that work value by value, with the bits of native/kernels/formulas.h.
#pragma once

#include "common.cuh"

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Unlike fmaxf and fminf, these give b if either is NaN.
DEVICE float larger(float a, float b) { return a > b ? a : b; }
DEVICE float smaller(float a, float b) { return a < b ? a : b; }

// Adding this leaves a small number's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// A sum has this many running totals, as in universal arithmetic: term i goes to total i % kLanes.
constexpr int kLanes = 16;

// Each half of a warp joins its lanes' totals, and all its lanes get the result.
DEVICE float sum_lanes(float x) {
  UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) x += shuffle_xor(x, distance);
  return x;
}

DEVICE float largest_lane(float x) {
  UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) x = larger(x, shuffle_xor(x, distance));
  return x;
}

// The coefficients run from the constant term up.
DEVICE float polynomial(float, float last) { return last; }
template <class... Higher>
DEVICE float polynomial(float x, float first, Higher... higher) {
  return fmaf(polynomial(x, higher...), x, first);
}

// Zero below -87, and capped at e^88; NaN stays NaN.
DEVICE float exponential(float x) {
  const float capped = smaller(88.f, x), shifted = fmaf(capped, 1.44269504f, kRounder), twos = shifted - kRounder;
  const float rest = fmaf(twos, -1.42860682e-6f, fmaf(twos, -0.693145752f, capped));
  const float series = polynomial(rest, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  const float result = series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
  return x < -87.f ? 0.f : result;
}

DEVICE float sigmoid(float x) { return 1.f / (1.f + exponential(-x)); }
DEVICE float silu(float x) { return x / (1.f + exponential(-x)); }

DEVICE float softplus(float x) {
  const float u = exponential(-fabsf(x)), z = u / (2.f + u);
  const float series = polynomial(z * z, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13, 2.f / 15);
  return fmaf(series, z, larger(x, 0.f));
}

DEVICE float capped(float x, float cap) { return cap == 0 ? x : fmaf(sigmoid(x * (2 / cap)), 2 * cap, -cap); }

DEVICE float gelu(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  return x / (1.f + exponential(-x * fmaf(x * x, kCubic, kLinear)));
}

DEVICE float exact_gelu(float x) {
  const float size = fabsf(x);
  float series = polynomial(size * 0.707106781f, 1.f, 0.0705230784f, 0.0422820123f, 0.0092705272f, 0.0001520143f,
                            0.0002765672f, 0.0000430638f);
  UNROLL
  for (int squaring = 0; squaring < 4; ++squaring) series *= series;
  return fmaf(size / series, -0.5f, larger(x, 0.f));
}

DEVICE float clamped(float x, float low, float high) { return smaller(high, larger(low, x)); }

DEVICE float signed_root(float x, float floor) {
  const float root = sqrtf(larger(floor, fabsf(x)));
  return x == 0.f ? x : x < 0.f ? -root : root;
}

// As native/instructions.h numbers and describes them.
enum class Function {
  kCopy,
  kAdd,
  kMultiply,
  kAffine,
  kSigmoid,
  kSilu,
  kSquaredRelu,
  kSoftCap,
  kSoftplus,
  kSignedRoot,
  kSigmoidGate,
  kSiluGate,
  kGeluGate,
  kClampedSwiglu,
  kSitu,
  kDecay,
  kSoftplusDecay,
  kBoundedDecay,
  kGelu,
  kExactGelu,
};

struct Formula {
  Function function;
  float first, second;
};

// Where the function is a constant, only its own case is compiled.
DEVICE float apply_formula(const Formula& formula, float a, float b) {
  const float first = formula.first, second = formula.second;
  switch (formula.function) {
    case Function::kCopy:
      break;
    case Function::kAdd:
      return a + b;
    case Function::kMultiply:
      return a * b;
    case Function::kAffine:
      return a * first + second;
    case Function::kSigmoid:
      return sigmoid(a);
    case Function::kSilu:
      return silu(a);
    case Function::kSquaredRelu:
      return a < 0.f ? 0.f : a * a;
    case Function::kSoftCap:
      return capped(a, first);
    case Function::kSoftplus:
      return clamped(softplus(a), first, second);
    case Function::kSignedRoot:
      return signed_root(a, first);
    case Function::kSigmoidGate:
      return sigmoid(a) * b;
    case Function::kSiluGate:
      return silu(a) * b;
    case Function::kGeluGate:
      return gelu(a) * b;
    case Function::kClampedSwiglu:
      a = smaller(second, a);
      return a / (1.f + exponential(a * -first)) * (clamped(b, -second, second) + 1.f);
    case Function::kSitu:
      return capped(a, first) / (1.f + exponential(-a)) * capped(b, second);
    case Function::kDecay:
      return exponential(a * b);
    case Function::kSoftplusDecay:
      return exponential(softplus(a) * b);
    case Function::kBoundedDecay:
      return exponential(first * sigmoid(-a * b));
    case Function::kGelu:
      return gelu(a);
    case Function::kExactGelu:
      return exact_gelu(a);
  }
  return a;
}
