// All that depends on the processor or the operating system, outside the vector layer.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long);  // without the macros of windows.h
#endif

namespace outrider::cpu {

#if defined(__x86_64__)

// The processor is asked directly. __builtin_cpu_supports needs a runtime that Clang on Windows may lack, and a
// compiler that is as new as the feature.
struct Leaf {
  uint32_t eax, ebx, ecx, edx;
};

inline Leaf cpuid(uint32_t number, uint32_t subleaf = 0) {
  Leaf leaf;
  // Volatile, or the compiler takes it for cheap, and runs it in kernels ahead of the test that it has run before.
  asm volatile("cpuid" : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx) : "a"(number), "c"(subleaf));
  return leaf;
}

// XCR0, which has a bit for each kind of register that the system keeps when it switches threads.
inline uint32_t saved_registers() {
  uint32_t low;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");  // volatile, as it faults where OSXSAVE is off
  return low;
}

struct Features {
  bool is_intel, avx2, avx_vnni, avx512, avx512_vnni;
};

__attribute__((noinline)) inline Features ask_for_features() {
  constexpr uint32_t kFma = 1 << 12, kOsxsave = 1 << 27, kAvx = 1 << 28;   // leaf 1, ecx
  constexpr uint32_t kAvx2 = 1 << 5, kAvx512FDqBwVl = 3 << 16 | 3u << 30;  // leaf 7, ebx
  constexpr uint32_t kAvx512Vnni = 1 << 11, kAvxVnni = 1 << 4;             // its ecx, and its subleaf 1's eax
  constexpr uint32_t kYmmState = 0x06, kZmmState = 0xe0;                   // XCR0
  constexpr uint32_t kGenuine = 0x756e6547;                                // "Genu" begins Intel's name
  const auto has = [](uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; };

  Features found{};
  const Leaf vendor = cpuid(0);
  found.is_intel = vendor.ebx == kGenuine;
  if (vendor.eax < 7 || !has(cpuid(1).ecx, kFma | kOsxsave | kAvx)) return found;
  uint32_t saved = saved_registers();
#ifdef __APPLE__
  saved |= kZmmState;  // macOS sets these only once a thread has used the registers
#endif
  const Leaf extended = cpuid(7);
  found.avx2 = has(saved, kYmmState) && has(extended.ebx, kAvx2);  // every such processor has F16C
  found.avx_vnni = found.avx2 && extended.eax >= 1 && has(cpuid(7, 1).eax, kAvxVnni);
  found.avx512 = found.avx2 && has(saved, kZmmState) && has(extended.ebx, kAvx512FDqBwVl);
  found.avx512_vnni = found.avx512 && has(extended.ecx, kAvx512Vnni);
  return found;
}

// Asked once, as cpuid takes microseconds in a virtual machine. A global would be set up by every kernel set's file, in
// instructions that the processor may lack.
inline const Features& features() {
  static const Features found = ask_for_features();
  return found;
}

inline bool has_avx2() { return features().avx2; }
inline bool has_avx_vnni() { return features().avx_vnni; }
inline bool has_avx512() { return features().avx512; }
inline bool has_avx512_vnni() { return features().avx512_vnni; }

inline void relax() { _mm_pause(); }

// An Intel core reads memory about a fifth faster from several pages at once. Zen 3 gains little by it.
inline bool prefers_interleaved_reads() { return features().is_intel; }

constexpr uint64_t kNearestWithoutDenormals = 0x9fc0;
inline uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

#elif defined(__aarch64__)

// The numbers are spelled out, as older systems' headers lack their names. Such a system says no.
#if defined(__linux__)
inline bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
inline bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }  // HWCAP2_I8MM
#elif defined(__APPLE__)
inline bool has_dot_product() { return true; }  // as every Arm Mac has, though macOS 11 does not say so
inline bool has_i8mm() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
}
#elif defined(_WIN32)
inline bool has_dot_product() { return IsProcessorFeaturePresent(43); }  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
inline bool has_i8mm() { return IsProcessorFeaturePresent(66); }         // PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
#else
inline bool has_dot_product() { return true; }
inline bool has_i8mm() { return false; }
#endif

inline void relax() { asm volatile("isb"); }  // `yield` takes no time, so a count of spins would be over at once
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
