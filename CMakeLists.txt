cmake_minimum_required(VERSION 3.20)
project(outrider LANGUAGES CXX)

set(OUTRIDER_KERNELS all CACHE STRING "The kernel sets to compile: all, needed, or names with commas between them")
option(OUTRIDER_WERROR "Treat compiler warnings as errors" OFF)
option(OUTRIDER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(OUTRIDER_EMULATE_AVX512 "Build the AVX-512 kernels on SIMDe, to test them on an AVX2 machine" OFF)
option(OUTRIDER_EMULATE_AVXVNNI "The same for the AVX-VNNI kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(WIN32)
  include(cmake/windows.cmake)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE native src/outrider/backends)
# A contraction chosen by the compiler could differ between two tile shapes, and so break exactness.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow
                       $<$<BOOL:${OUTRIDER_WERROR}>:-Werror>)
if(OUTRIDER_SANITIZE)
  set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitize} -O1 -g1)
  target_link_options(settings INTERFACE ${sanitize})
else()
  target_compile_options(settings INTERFACE -Wframe-larger-than=409600)  # see kJobStackBytes
endif()

add_library(core OBJECT
  native/dispatch.cpp native/draft_memory.cpp native/draft_votes.cpp native/fetch.cpp native/program.cpp
  native/read_ahead.cpp native/sampler.cpp native/system_thread.cpp native/thread_pool.cpp)
target_link_libraries(core PUBLIC settings Threads::Threads)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS
  native/binding.cpp native/bind_attention.cpp native/bind_matmuls.cpp native/bind_memory.cpp native/bind_program.cpp
  native/bind_recurrence.cpp native/bind_rowwise.cpp)
# nanobind's headers are slow to parse, so the files that include them are compiled together.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE core)

include(cmake/kernel_sets.cmake)

# Add sets from the plainest up: of an inline library function, the linker keeps the first copy.
# native/isas.h says which processors run each.
add_kernel_set(portable)
add_kernel_set(portable_fused -O1)  # few machines run it, so a short build counts for more than its speed
string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)  # Windows says AMD64 or ARM64, and FreeBSD amd64
if(processor MATCHES "x86_64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(OUTRIDER_EMULATE_AVXVNNI)
    target_compile_definitions(settings INTERFACE OUTRIDER_EMULATE_AVXVNNI)
    add_kernel_set(avx2 ${avx2})
    add_kernel_set(avxvnni ${avx2} -Wno-psabi -O1)
  else()
    add_kernel_sets_alike(avx2 avxvnni OPTIONS ${avx2} NEWER_OPTIONS -mavxvnni
                          HEADER immintrin.h TYPE __m256i INTRINSIC "_mm256_dpbusd_avx_epi32(x, x, x)")
  endif()
  if(OUTRIDER_EMULATE_AVX512)
    target_compile_definitions(settings INTERFACE OUTRIDER_EMULATE_AVX512)
    set(emulated ${avx2} -Wno-psabi -O1)  # SIMDe takes many times as long to compile at -O3
    add_kernel_set(avx512bw ${emulated})
    add_kernel_set(avx512 ${emulated})
  else()
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_kernel_set(avx512bw ${avx512})
    add_kernel_set(avx512 ${avx512} -mavx512vnni)
  endif()
elseif(processor MATCHES "aarch64|arm64")
  set(neon -march=armv8.2-a+dotprod)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND neon -fno-schedule-insns)  # as on x86. That pass moves a tile's loads to its top, and they spill
  endif()
  add_kernel_sets_alike(neon i8mm OPTIONS ${neon} NEWER_OPTIONS -march=armv8.2-a+dotprod+i8mm
                        HEADER arm_neon.h TYPE int32x4_t INTRINSIC "vmmlaq_s32(x, int8x16_t(x), int8x16_t(x))")
endif()
finish_kernel_sets()
if(WIN32)
  adapt_to_windows()
endif()

install(TARGETS _native LIBRARY DESTINATION outrider/backends/native)
