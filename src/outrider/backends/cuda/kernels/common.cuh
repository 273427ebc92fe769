// What every kernel uses. NVRTC compiles it as it is; the emulator puts emulator/intrinsics.h before it.
//
// There is no standard library. Arithmetic is IEEE with denormals flushed, and only `fmaf` fuses.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr int kWarp = 32;
constexpr int kBlockTokens = 32;

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

// The few operations that have two bodies. The emulator's are in emulator/intrinsics.h.
#ifdef __CUDACC__

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE uint16_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The first of the two values goes to the upper half.
DEVICE float nearest_bf16(float value) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(value), "f"(0.f));
  return __uint_as_float(bits);
}

// d += a b on the tensor cores, for a warp: a is 16 x 32 and b is 32 x 8, in int8. With g = lane / 4 and t = lane % 4:
//
//   a[i] has row g + 8 * (i % 2), and the four columns from 4 * t + 16 * (i / 2)
//   b[i] has column g, and the four rows from 4 * t + 16 * i
//   d[i] is row g + 8 * (i / 2), column 2 * t + i % 2
DEVICE void mma_16x8x32(int (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same over 16 columns of a, with the first two of its registers and the first of b's.
DEVICE void mma_16x8x16(int (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. It takes no register, and does not stall.
template <int kBytes>
DEVICE void copy_async(void* to, const void* from) {
  const uint32_t target = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const uint64_t source = __cvta_generic_to_global(from);
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(kBytes) : "memory");
}

// Makes one group, which may be empty, of this thread's copies since the last call.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending groups. Other threads see the copies only after a barrier.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The launch's `shared_bytes`, at a multiple of 16.
template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_words[];
  return reinterpret_cast<T*>(dynamic_shared_words);
}

#endif

DEVICE int lane_index() { return threadIdx.x % kWarp; }
DEVICE int warp_index() { return threadIdx.x / kWarp; }
DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// A whole warp must reach a shuffle together, but for the lanes that have returned. `width` cuts it into groups.
template <class T>
DEVICE T shuffle(T value, int lane, int width = kWarp) {
  return __shfl_sync(~0u, value, lane, width);
}

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// The structures below have their twins in operands.py, and mean what those of native/instructions.h do.

struct Rows {
  float* data;
  int64_t stride;
  int width;

  DEVICE float* operator[](int64_t row) const { return data + row * stride; }
};

struct Pool {
  uint8_t* data;
  int64_t stride;

  template <class T>
  DEVICE T* at(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

struct Log {
  Pool pool;
  int rows;
  int64_t row_floats;

  DEVICE float* row(int slot, int position) const { return pool.at<float>(slot) + position % rows * row_floats; }
};

struct alignas(16) Chunk {
  int first_row, rows;
  int start;
  int slot;
  int committed, commit_to;
  int first_block, num_blocks;

  DEVICE int end() const { return start + rows; }
};

// What images change in a row. It is all zeros in a prompt that has none.
struct ImageRow {
  int rope_shifts[3];  // added to its position, on each axis
  int keys_ahead;      // that it sees, where attention is bidirectional
  int has_embedding;   // which the host has already written
};

// A grid is sized for its bucket. A block whose row or chunk lies beyond these counts must write nothing.
struct Step {
  const int* counts;
  const Chunk* chunks;
  const int *tokens, *positions, *chunk_of_row;
  const ImageRow* image_rows;
  const int* blocks;

  DEVICE int rows() const { return counts[0]; }
  DEVICE int num_chunks() const { return counts[1]; }
  DEVICE int block_at(const Chunk& chunk, int position) const {
    return blocks[chunk.first_block + position / kBlockTokens];
  }
};
