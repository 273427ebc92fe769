// The vector types of one instruction set. Its header defines kLanes, includes this file, and adds:
//
//   multiply_add(a, b, c)     a * b + c
//   kFused                    whether that rounds once. Only such a set serves universal arithmetic
//   load(F16*), load(Bf16*), load(int8_t*), store(F16*, x)
//   dot8<kTerms>(sums, w0, w1, x0, x1)
//                             adds to each lane the products of its 8 bytes in w0 and w1 with those in x0 and x1
//   dot4<16>(sums, w, x)      the same for 4 bytes. Only a set with kShortSums needs it
//   dot_total<kTerms>(sums)   the int32 value of such sums, after at most one part of a block
//   kHasDot2, dot2(sums, a, b) if it has one: adds to each lane the products of its two int16 in a with those in b
//   shuffle_bytes(x, indices) for each index, which is under 16, that byte of the 16 of x among which the index lies
//   select_bytes(x, bits, set, clear)
//                             each byte of `set` where x has one of that byte's `bits`, and of `clear` elsewhere
//   look_up<kEntries>(grid, indices)
//                             the entries for the first and the second of each lane's two indices. An entry is four
//                             bytes under 16. The grid has them all again as nibbles, in the order 0, 2, 1, 3
//   kQ8Offset                 what is added to a signed 8-bit weight to store it
//   kShortSums                whether dot8 adds kTerms products in 16 bits: 16 of small levels, 4 of unsigned bytes
//                             (whose activations need headroom), or 2 of signed bytes
//   kLikeShortSums            whether activations have that headroom, and Q8_0 is stored signed. It gives a set with
//                             32-bit sums the bits of one with 16-bit sums
#pragma once

#include <cstdint>
#include <cstring>

#define OUTRIDER_INLINE inline __attribute__((always_inline))
#define OUTRIDER_LAMBDA __attribute__((always_inline))
#define OUTRIDER_UNROLL _Pragma("GCC unroll 32")
#define OUTRIDER_ROLLED _Pragma("GCC unroll 1")  // where unrolling would only lengthen the build

namespace outrider::OUTRIDER_ISA {

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
typedef uint16_t Shorts __attribute__((vector_size(sizeof(Words))));
typedef uint8_t Bytes __attribute__((vector_size(sizeof(Words))));

struct WordsPair {
  Words low, high;
};

enum class F16 : uint16_t {};
enum class Bf16 : uint16_t {};

template <class V>
OUTRIDER_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
OUTRIDER_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero, unlike adding it, changes no value, so the compiler drops it.
OUTRIDER_INLINE Floats splat(float value) { return value - Floats{}; }

}  // namespace outrider::OUTRIDER_ISA
