// The kernels, compiled once per instruction set and chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "instructions.h"
#include "step.h"
#include "thread_pool.h"

namespace outrider {

// Rows of ggml's quantised blocks.
struct BlockRows {
  const uint8_t* data;
  int64_t stride;

  const uint8_t* operator[](int64_t row) const { return data + row * stride; }
};

// The sampler passes over a run of scores if a bound says that none of them can matter.
constexpr int kRunScores = 32, kBoundedRuns = 16;

struct KernelSet {
  const char* name;
  // For others who read its packed bytes: the outputs in a panel, and what is added to a stored level.
  int panel_outputs;
  int (*level_offset)(Format);
  void (*execute)(const Instruction&, const Step&, Worker&);
  // Packs `count` rows of weights as the matrix's outputs from `first_output` on.
  void (*pack)(const Rows& weights, int count, const Matrix& matrix, int first_output, Worker&);
  // The same for rows that are already quantised, in the matrix's format.
  void (*repack)(const BlockRows& rows, int count, const Matrix& matrix, int first_output, Worker&);
  // The lowest index of the largest value; -1 if one is NaN.
  int (*argmax)(const float* values, int count);
  // The sum of exp((value - top) * scale).
  double (*sum_exp)(const float* values, int count, float top, float scale, bool is_universal);
  // The largest value in each of kBoundedRuns runs.
  void (*bound_scores)(const float* values, float* bounds);
  // For each of kBoundedRuns runs, at least its largest (value - top) * scale + noise, for tokens from `first` on.
  void (*bound_race)(const float* values, int first, float top, float scale, uint64_t key, float* bounds);
  // out[i] = rows[i] . x, for rows of bf16.
  void (*dot_rows)(const uint16_t* rows, int count, int width, const float* x, float* out);
};

// The sets that were built and that this processor runs, the fastest first.
std::vector<const KernelSet*> usable_kernel_sets();

// The names of the sets that were built with little optimisation, as spares. They give the same bits, more slowly.
std::vector<std::string> spare_isas();

// A kernel set, its arithmetic and the threads that run it.
struct Device {
  Device(const std::string& name, int threads, bool universal);

  const std::string isa;
  const bool is_universal;
  const KernelSet& kernels;
  ThreadPool pool;
};

}  // namespace outrider
