// The sampler, which picks one sequence's tokens from its logits.
//
// A token is argmax(logit / temperature + g) over the tokens that pass the filters, where g is Gumbel noise from a
// hash of (seed, position, token). That is an exact sample of the softmax, and there is no generator state to lose.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "dispatch.h"

namespace outrider {

struct SamplingRule {
  double temperature;  // 0 is greedy
  int top_k;           // 0 keeps all
  double top_p, min_p;
  uint64_t seed;
  float presence_penalty, frequency_penalty, repetition_penalty;
  std::vector<std::pair<int, float>> bias;
};

struct Candidate {
  float score;
  int32_t token;
};

// Memory for one call, with an element of each kind per token.
struct SamplerScratch {
  float* scores;
  Candidate* candidates;
};

// Tokens that a draft scores beyond its logits, each with its row of the LM head.
struct RareTokens {
  int count = 0, width = 0;
  const int32_t* ids = nullptr;
  const uint16_t* rows = nullptr;  // bf16, [count][width]
  const float* hidden = nullptr;
  float gain = 1, cap = 0;  // a product is scaled, then softly capped unless the cap is 0
};

// The Gumbel noise that a sampler adds to a token's score, to within the last bits.
double gumbel_noise(uint64_t seed, int64_t position, int token);

class Sampler {
 public:
  // Only tokens below `num_tokens` can be picked.
  Sampler(const Device& device, int num_tokens, SamplingRule rule, const std::vector<int>& prompt);

  // Counts a generated token toward the penalties.
  void observe(int token);

  // The token for this position, or -1 if the logits are not finite. A `mask` has a bit for each token that is
  // allowed, the lowest bit first.
  int pick(const float* logits, const uint8_t* mask, int64_t position, SamplerScratch scratch) const;

  // A drafter's token, picked with the same rule and noise, and its probability. The `count` logits are those of
  // `ids`, which ascend, or else of the lowest ids. The `earlier` drafts count toward the penalties. The token is -1 if
  // the logits are not finite.
  std::pair<int, double> guess(const float* logits, const int32_t* ids, int count, const RareTokens& rare,
                               int64_t position, const std::vector<int>& earlier, SamplerScratch scratch) const;

  // The `count` likeliest tokens by the raw logits, the best first.
  std::vector<int> likeliest(const float* logits, int count, SamplerScratch scratch) const;

  // Leaves in `scratch.candidates` up to `count` of the tokens that `pick` would score highest before its noise, the
  // best first, and returns how many. Those that are far behind the best are left out.
  int rivals(const float* logits, const uint8_t* mask, int count, SamplerScratch scratch) const;

  double log_sum_exp(const float* logits, int count) const;

  int num_tokens() const { return num_tokens_; }

 private:
  struct Choices;
  using Counts = std::unordered_map<int, int>;
  void adjust(const Choices& choices, const Counts& times_generated, float* scores) const;
  const float* scores_of(const float* logits, const uint8_t* mask, float* scratch) const;
  int filter(const float* scores, int num_scores, float top, Candidate* candidates) const;
  int choose(const Choices& choices, const float* scores, int64_t position, Candidate* candidates) const;

  const KernelSet& kernels_;
  bool is_universal_;
  int num_tokens_;
  SamplingRule rule_;
  bool penalised_;
  Counts times_generated_;  // 0 for a token that only the prompt has
};

}  // namespace outrider
