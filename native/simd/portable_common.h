// What the two portable sets share. They have no intrinsics: the compiler maps their vectors to what the processor has.
#pragma once

namespace outrider::OUTRIDER_ISA {
constexpr int kLanes = 4;
}

#include "simd/plain_choices.h"

namespace outrider::OUTRIDER_ISA {

constexpr bool kHasDot2 = false;

OUTRIDER_INLINE Words load_halfwords(const void* from) {
  return __builtin_convertvector(read<Vector<uint16_t>>(from), Words);
}

constexpr uint32_t kExponentGap = (127 - 15) << 23;  // between the biases of f32 and f16

OUTRIDER_INLINE Floats load(const F16* from) {
  const Words bits = load_halfwords(from), size = bits & 0x7fff;
  const Words normal = (size << 13) + kExponentGap;
  const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  const Words wide = Ints(size) < 0x400 ? subnormal : Ints(size) < 0x7c00 ? normal : normal + kExponentGap;
  return Floats(wide | (bits & 0x8000) << 16);
}

OUTRIDER_INLINE Floats load(const Bf16* from) { return Floats(load_halfwords(from) << 16); }

OUTRIDER_INLINE Floats load(const int8_t* from) { return __builtin_convertvector(read<Vector<int8_t>>(from), Floats); }

OUTRIDER_INLINE void store(F16* to, Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  const Floats value = Floats(size);
  const Words normal = (size - kExponentGap + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = Words(value + 0.5f) & 0x7ff;  // the last bit of a half is worth 2^-24, as a subnormal's is
  const Words infinite = Words{} + 0x7c00, not_a_number = Words{} + 0x7e00;
  const Words narrow = value < 0x1p-14f   ? subnormal
                       : value < 65536.f  ? normal
                       : value >= 65536.f ? infinite
                                          : not_a_number;
  write(to, __builtin_convertvector(narrow | (Words(x) >> 16 & 0x8000), Vector<uint16_t>));
}

OUTRIDER_INLINE Words shuffle_bytes(Words x, Words indices) {
  Bytes chosen{};
  OUTRIDER_ROLLED
  for (int i = 0; i < 16; ++i) chosen[i] = Bytes(x)[Bytes(indices)[i]];
  return Words(chosen);
}

typedef int16_t SignedShorts __attribute__((vector_size(16)));

OUTRIDER_INLINE Shorts even_bytes(Words x) { return Shorts(SignedShorts(Shorts(x) << 8) >> 8); }
OUTRIDER_INLINE Shorts odd_bytes(Words x) { return Shorts(SignedShorts(x) >> 8); }

template <bool kSigned>
OUTRIDER_INLINE Shorts byte_products(Words w, Words x) {
  if constexpr (kSigned) return even_bytes(w) * even_bytes(x) + odd_bytes(w) * odd_bytes(x);
  return (Shorts(w) & 0xff) * even_bytes(x) + (Shorts(w) >> 8) * odd_bytes(x);
}

OUTRIDER_INLINE Ints add_pairs(Shorts shorts) { return (Ints(Words(shorts) << 16) >> 16) + (Ints(shorts) >> 16); }

}  // namespace outrider::OUTRIDER_ISA
