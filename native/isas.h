// Which processors run which kernel set. The build asks this too, to compile only what is needed.
#pragma once

#include <string>
#include <vector>

#include "cpu.h"

namespace outrider {

// The sets that this processor runs, whether or not they were built, the fastest first.
inline std::vector<std::string> supported_isas() {
  std::vector<std::string> isas;
#if defined(__x86_64__)
#ifdef OUTRIDER_EMULATE_AVX512
  if (cpu::has_avx2()) isas = {"avx512", "avx512bw"};
#else
  if (cpu::has_avx512_vnni()) isas.push_back("avx512");
  if (cpu::has_avx512()) isas.push_back("avx512bw");
#endif
#ifdef OUTRIDER_EMULATE_AVXVNNI
  if (cpu::has_avx2()) isas.push_back("avxvnni");
#else
  if (cpu::has_avx_vnni()) isas.push_back("avxvnni");
#endif
  if (cpu::has_avx2()) isas.push_back("avx2");
#elif defined(__aarch64__)
  if (cpu::has_dot_product() && cpu::has_i8mm()) isas.push_back("i8mm");
  if (cpu::has_dot_product()) isas.push_back("neon");
#endif
  isas.push_back("portable");
  return isas;
}

}  // namespace outrider
