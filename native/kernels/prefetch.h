// Ways to ask for memory before it is read. Addresses are integers, as they may lie beyond their array.
#pragma once

#include <algorithm>

#include "cpu.h"
#include "simd/vector.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kLineBytes = 64, kMemoryPageBytes = 4096;
constexpr int kStrands = 4;  // the pages to read at once, on a processor that gains by it

OUTRIDER_INLINE uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }
OUTRIDER_INLINE void fetch_line(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

// At most a line in each step. To ask for a line again costs less than a branch would.
constexpr int64_t pace_for(int64_t bytes, int64_t steps) {
  return steps ? std::min<int64_t>((bytes + steps - 1) / steps, kLineBytes) : 0;
}

// Asks for a run of memory evenly over a loop's steps.
class RunPrefetcher {
 public:
  RunPrefetcher(const void* from, int64_t bytes, int64_t steps)
      : next_(address_of(from)), pace_(pace_for(bytes, steps)) {}

  OUTRIDER_INLINE void step() { fetch_line(next_), next_ += pace_; }

 private:
  uintptr_t next_, pace_;
};

// `bytes` in all, in equal pieces that begin `stride` apart.
struct Strands {
  uintptr_t from = 0;
  int64_t bytes = 0, count = 1, stride = 0;

  static Strands of_run(const void* from, int64_t bytes) {
    const int64_t count = cpu::prefers_interleaved_reads() && bytes >= kStrands * kMemoryPageBytes ? kStrands : 1;
    return {address_of(from), bytes, count, bytes / count};
  }

  Strands part(int index, int parts) const {
    const int64_t each = bytes / parts;
    return {from + index * (count == 1 ? each : each / kStrands), each, count, stride};
  }
};

// Asks for each of the strands in turn, evenly over a loop's steps.
class Prefetcher {
 public:
  Prefetcher(const Strands& wanted, int64_t steps)
      : next_(wanted.from),
        stride_(wanted.stride),
        end_(wanted.from + wanted.count * wanted.stride),
        back_(wanted.count * wanted.stride - pace_for(wanted.bytes, steps)) {}

  OUTRIDER_INLINE void step() {
    fetch_line(next_), next_ += stride_;
    next_ = next_ < end_ ? next_ : next_ - back_;
  }

  static void fetch(const Strands& wanted) {
    Prefetcher all(wanted, 1);
    for (int64_t done = 0; done < wanted.bytes; done += kLineBytes) {
      all.step();
      asm volatile("");  // or GCC drops a loop that only prefetches
    }
  }

 private:
  uintptr_t next_, stride_, end_, back_;
};

// Runs ahead of a reader of weights, by `bytes` in each step.
struct Lookahead {
  uintptr_t next;
  int bytes;
  bool is_interleaved = cpu::prefers_interleaved_reads();

  // For a loop that arithmetic holds back, where asking for lines again costs less than counting them. If memory
  // holds it back, `step` is faster.
  OUTRIDER_INLINE void step_roughly() {
    constexpr int kMostBytes = 5 * kLineBytes;
    if (is_interleaved || bytes > kMostBytes) return step();
    fetch_line(next);
    if (bytes > kLineBytes) {
      OUTRIDER_UNROLL
      for (int at = kLineBytes; at < kMostBytes; at += kLineBytes) fetch_line(next + at);
    }
    next += bytes;
  }

  OUTRIDER_INLINE void step() {
    const uintptr_t from = next;
    next += bytes;
    if (!is_interleaved) {
      for (uintptr_t line = from; line < next; line += kLineBytes) fetch_line(line);
      return;
    }
    // While `next` goes through a window of pages, each page of the window after it is gone through.
    constexpr uintptr_t kWindow = kStrands * kMemoryPageBytes, kRound = kStrands * kLineBytes;
    for (uintptr_t at = (from + kRound - 1) / kRound * kRound; at < next; at += kRound) {
      const uintptr_t line = at / kWindow * kWindow + kWindow + at % kWindow / kStrands;
      OUTRIDER_UNROLL
      for (int page = 0; page < kStrands; ++page) fetch_line(line + page * kMemoryPageBytes);
    }
  }
};

}  // namespace outrider::OUTRIDER_ISA
