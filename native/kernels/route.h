// The router of a mixture of experts, which chooses each row's experts.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/softmax.h"

namespace outrider::OUTRIDER_ISA {

// `scores` is padded to whole vectors.
inline void score_experts(const float* logits, int experts, bool by_sigmoid, float* scores) {
  const int padded = ceil_div(experts, kLanes) * kLanes;
  std::fill(std::copy_n(logits, experts, scores), scores + padded, -kInfinity);
  if (by_sigmoid) {
    for (int i = 0; i < padded; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
    return;
  }
  const float total = exponentiate(scores, padded).sum;
  for (int i = 0; i < padded; i += kLanes) store(scores + i, load(scores + i) / total);
}

inline void execute(const Route& op, const Step& step, Worker& worker) {
  const int experts = op.logits.width, chosen = op.out.width / 2;
  parallel_for_rows(worker, step.rows, experts, [&](int row) {
    alignas(64) float scores[kMaxExperts];
    score_experts(op.logits[row], experts, op.sigmoid, scores);

    // An insertion sort of the best so far. Until it ends, `weights` holds what they are ranked by.
    float *numbers = op.out[row], *weights = numbers + chosen;
    for (int expert = 0; expert < experts; ++expert) {
      const float rank = op.bias.data ? scores[expert] + op.bias.data[expert] : scores[expert];
      if (expert >= chosen && !(rank > weights[chosen - 1])) continue;
      int i = std::min(expert, chosen - 1);
      for (; i > 0 && rank > weights[i - 1]; --i) numbers[i] = numbers[i - 1], weights[i] = weights[i - 1];
      numbers[i] = static_cast<float>(expert), weights[i] = rank;
    }

    float total = 0;
    for (int i = 0; i < chosen; ++i) total += weights[i] = scores[static_cast<int>(numbers[i])];
    for (int i = 0; i < chosen; ++i)
      weights[i] = (op.normalised ? weights[i] / (total + 1e-20f) : weights[i]) * op.gain;
  });
}

}  // namespace outrider::OUTRIDER_ISA
