// All that depends on the processor or the operating system, outside the vector layer.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace outrider::cpu {

#if defined(__x86_64__)

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

inline bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

inline void relax() { _mm_pause(); }

// An Intel core reads memory about a fifth faster from several pages at once. Others have not been measured.
inline bool prefers_interleaved_reads() { return __builtin_cpu_is("intel"); }

constexpr uint64_t kNearestWithoutDenormals = 0x9fc0;
inline uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

#elif defined(__aarch64__)

inline bool has_dot_product() {
#ifdef __linux__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return true;
#endif
}

inline void relax() { asm volatile("yield"); }
inline bool prefers_interleaved_reads() { return false; }

constexpr uint64_t kNearestWithoutDenormals = 1 << 24;
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }

#else

inline void relax() {}
inline bool prefers_interleaved_reads() { return false; }

constexpr uint64_t kNearestWithoutDenormals = 0;
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}

#endif

// Gives every thread the same arithmetic, whatever the host program has set. Denormals are flushed because a
// decaying recurrent state is full of them, and they are slow.
class FloatModeGuard {
 public:
  FloatModeGuard() : saved_(float_mode()) { set_float_mode(kNearestWithoutDenormals); }
  ~FloatModeGuard() { set_float_mode(saved_); }

 private:
  uint64_t saved_;
};

}  // namespace outrider::cpu
