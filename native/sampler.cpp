#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu.h"
#include "elementary.h"
#include "noise.h"
#include "program.h"

namespace outrider {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr float kLargestFloat = std::numeric_limits<float>::max();

double logarithm(double x, bool is_universal) { return is_universal ? elementary::log(x) : std::log(x); }

// Ties go to the lowest id.
bool ranks_before(const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

// visit(index) in order, but not in runs whose bound is below `bar`, which may rise meanwhile.
template <class Bound, class Visit>
void scan(int count, const double& bar, Bound bound, Visit visit) {
  constexpr int kScores = kRunScores * kBoundedRuns;
  int first = 0;
  for (float bounds[kBoundedRuns]; first + kScores <= count; first += kScores) {
    bound(first, bounds);
    for (int run = 0; run < kBoundedRuns; ++run) {
      if (bounds[run] < bar) continue;
      for (int i = 0; i < kRunScores; ++i) visit(first + run * kRunScores + i);
    }
  }
  for (; first < count; ++first) visit(first);
}

// Collects, in no order, the best `limit` of the tokens that score at least `floor`.
int collect_best(const KernelSet& kernels, const float* scores, int count, double floor, int limit, Candidate* best) {
  int size = 0;
  const auto prune = [&] {
    std::nth_element(best, best + limit - 1, best + size, ranks_before);
    size = limit;
    floor = std::nextafter(double{best[limit - 1].score}, kInfinity);
  };
  const auto bound = [&](int first, float* bounds) { kernels.bound_scores(scores + first, bounds); };
  scan(count, floor, bound, [&](int token) {
    if (scores[token] < floor) return;
    best[size++] = {scores[token], token};
    if (size / 2 > limit) prune();
  });
  if (size > limit) prune();
  return size;
}

// Moves to the front the fewest best candidates whose weights reach `mass`, in linear time.
template <class Weigh>
int keep_mass(Candidate* candidates, int count, double mass, Weigh weigh) {
  int kept = 0, end = count;  // the answer is in (kept, end]
  while (end - kept > 1) {
    const int middle = (kept + end) / 2;
    std::nth_element(candidates + kept, candidates + middle, candidates + end, ranks_before);
    const double better = weigh(candidates + kept, candidates + middle);
    if (better >= mass) end = middle;
    else kept = middle, mass -= better;
  }
  return end;
}

void ban_unmarked(const uint8_t* mask, int count, float* scores) {
  constexpr float kBanned = -std::numeric_limits<float>::infinity();
  for (int first = 0; first < count; first += 8) {
    const unsigned bits = mask[first / 8];
    if (bits == 0xff) continue;
    for (int bit = 0; bit < std::min(8, count - first); ++bit)
      if (!(bits >> bit & 1)) scores[first + bit] = kBanned;
  }
}

uint64_t noise_key(uint64_t seed, int64_t position) { return mix(mix(seed + kNoiseStride) + position * kNoiseStride); }

uint64_t noise_bits(uint64_t key, int token) { return mix(key + (token + uint64_t{1}) * kNoiseStride) >> 11; }

double noise_of(uint64_t bits, bool is_universal) {
  return -logarithm(-logarithm(std::max(bits, uint64_t{1}) * 0x1p-53, is_universal), is_universal);
}

// Keeps the entrant with the highest score plus noise.
class GumbelRace {
 public:
  GumbelRace(uint64_t seed, int64_t position, bool is_universal)
      : key_(noise_key(seed, position)), is_universal_(is_universal) {}

  void enter(int token, double score) {
    if (score + kLargestNoise < best_) return;
    const uint64_t bits = noise_bits(key_, token);
    // The noise is at most -ln(1 - u), which the leading ones of u bound: most tokens need no logarithm.
    const int leading_ones = __builtin_clzll(~(bits << 11));
    if (score + (leading_ones + 1) * 0.6932 < best_) return;
    const double total = score + noise_of(bits, is_universal_);
    if (total > best_ || (total == best_ && token < winner_)) best_ = total, winner_ = token;
  }

  // Tokens 0 to count - 1, each with (its score - top) * scale.
  void enter_all(const KernelSet& kernels, const float* scores, int count, float top, double scale) {
    const auto bound = [&](int first, float* bounds) {
      kernels.bound_race(scores + first, first, top, static_cast<float>(scale), key_, bounds);
    };
    scan(count, best_, bound, [&](int token) { enter(token, (scores[token] - double{top}) * scale); });
  }

  int winner() const { return winner_; }

 private:
  static constexpr double kLargestNoise = 37;  // of a 53-bit uniform
  uint64_t key_;
  bool is_universal_;
  double best_ = -kInfinity;
  int winner_ = -1;
};

}  // namespace

double gumbel_noise(uint64_t seed, int64_t position, int token) {
  return noise_of(noise_bits(noise_key(seed, position), token), false);
}

Sampler::Sampler(const Device& device, int num_tokens, SamplingRule rule, const std::vector<int>& prompt)
    : kernels_(device.kernels), is_universal_(device.is_universal), num_tokens_(num_tokens), rule_(std::move(rule)) {
  require(num_tokens > 0, "a sampler needs a token to pick");
  require(rule_.temperature >= 0 && rule_.top_k >= 0, "temperature and top_k cannot be negative");
  for (const auto& [token, bias] : rule_.bias) require(token >= 0 && token < num_tokens, "a bias is out of range");
  if (rule_.temperature > 0) rule_.temperature = std::clamp(rule_.temperature, 1e-30, 1e30);
  if (rule_.top_k >= num_tokens) rule_.top_k = 0;
  rule_.repetition_penalty = std::max(rule_.repetition_penalty, 1e-30f);  // zero times a ban would be NaN
  penalised_ = rule_.presence_penalty != 0 || rule_.frequency_penalty != 0 || rule_.repetition_penalty != 1;
  if (rule_.repetition_penalty == 1) return;
  for (const int token : prompt)
    if (token >= 0 && token < num_tokens) times_generated_[token];
}

void Sampler::observe(int token) {
  require(token >= 0 && token < num_tokens_, "a token is out of range");
  if (penalised_) ++times_generated_[token];
}

// The tokens that a row of scores stands for: `common` of `ids`, or else of the lowest ids, then the rare ones.
struct Sampler::Choices {
  int common;
  const int32_t* ids;
  RareTokens rare;

  int size() const { return common + rare.count; }
  int token_at(int index) const { return index >= common ? rare.ids[index - common] : ids ? ids[index] : index; }
  // size(), if the token is not among them.
  int index_of(int token) const {
    const int index = ids ? static_cast<int>(std::lower_bound(ids, ids + common, token) - ids) : token;
    if (index < common && token_at(index) == token) return index;
    return common + static_cast<int>(std::find(rare.ids, rare.ids + rare.count, token) - rare.ids);
  }
};

void Sampler::adjust(const Choices& choices, const Counts& times_generated, float* scores) const {
  for (const auto& [token, bias] : rule_.bias)
    if (const int index = choices.index_of(token); index < choices.size()) scores[index] += bias;
  for (const auto& [token, times] : times_generated) {
    const int index = choices.index_of(token);
    if (index == choices.size()) continue;
    float& score = scores[index];
    score = score > 0 ? std::min(score / rule_.repetition_penalty, kLargestFloat) : score * rule_.repetition_penalty;
    if (times > 0) score -= rule_.presence_penalty + rule_.frequency_penalty * times;
  }
}

// Applies top-k, top-p and min-p, and returns how many candidates are left.
int Sampler::filter(const float* scores, int num_scores, float top, Candidate* candidates) const {
  const double temperature = rule_.temperature;
  const auto score_of = [&](double weight) { return top + temperature * logarithm(weight, is_universal_); };
  const auto weigh = [&](const Candidate* first, const Candidate* end) {
    double sum = 0;
    for (; first < end; ++first) {
      const double exponent = (double{first->score} - top) / temperature;
      sum += is_universal_ ? elementary::top_p_weight(exponent) : std::exp(exponent);
    }
    return sum;
  };
  const double min_p_floor = score_of(rule_.min_p);
  const int limit = rule_.top_k ? rule_.top_k : num_scores;
  if (rule_.top_p >= 1) return collect_best(kernels_, scores, num_scores, min_p_floor, limit, candidates);

  int count;
  double total;
  if (rule_.top_k) {
    count = collect_best(kernels_, scores, num_scores, -kInfinity, limit, candidates);
    total = weigh(candidates, candidates + count);
  } else {
    total = kernels_.sum_exp(scores, num_scores, top, static_cast<float>(1 / temperature), is_universal_);
    // Tokens below this floor weigh, all together, less than top-p cuts.
    const double floor = std::min<double>(top, score_of((1 - rule_.top_p) * total / num_scores));
    count = collect_best(kernels_, scores, num_scores, floor, limit, candidates);
  }
  count = keep_mass(candidates, count, rule_.top_p * total, weigh);
  const auto too_rare = [&](const Candidate& candidate) { return candidate.score < min_p_floor; };
  return static_cast<int>(std::remove_if(candidates, candidates + count, too_rare) - candidates);
}

int Sampler::choose(const Choices& choices, const float* scores, int64_t position, Candidate* candidates) const {
  const int greedy = kernels_.argmax(scores, choices.size());
  if (greedy < 0 || !std::isfinite(scores[greedy])) return -1;
  if (rule_.temperature == 0) return choices.token_at(greedy);

  const double top = scores[greedy], inverse = 1 / rule_.temperature;
  GumbelRace race(rule_.seed, position, is_universal_);
  race.enter(choices.token_at(greedy), 0);  // it passes every filter, and sets a bar that most tokens miss
  if (rule_.top_k == 0 && rule_.top_p >= 1 && rule_.min_p <= 0) {
    const int in_order = choices.ids ? 0 : choices.common;
    race.enter_all(kernels_, scores, in_order, scores[greedy], inverse);
    for (int i = in_order; i < choices.size(); ++i) race.enter(choices.token_at(i), (scores[i] - top) * inverse);
  } else {
    const Candidate* end = candidates + filter(scores, choices.size(), scores[greedy], candidates);
    for (const Candidate* c = candidates; c < end; ++c)
      race.enter(choices.token_at(c->token), (c->score - top) * inverse);
  }
  return race.winner();
}

// The logits after bias, penalties and mask.
const float* Sampler::scores_of(const float* logits, const uint8_t* mask, float* scratch) const {
  if (!mask && rule_.bias.empty() && times_generated_.empty()) return logits;
  std::copy_n(logits, num_tokens_, scratch);
  adjust({num_tokens_, nullptr, {}}, times_generated_, scratch);
  if (mask) ban_unmarked(mask, num_tokens_, scratch);
  return scratch;
}

int Sampler::pick(const float* logits, const uint8_t* mask, int64_t position, SamplerScratch scratch) const {
  cpu::FloatModeGuard guard;
  return choose({num_tokens_, nullptr, {}}, scores_of(logits, mask, scratch.scores), position, scratch.candidates);
}

int Sampler::rivals(const float* logits, const uint8_t* mask, int count, SamplerScratch scratch) const {
  constexpr double kFarBehind = 8;
  cpu::FloatModeGuard guard;
  const float* scores = scores_of(logits, mask, scratch.scores);
  Candidate* best = scratch.candidates;
  int size = 0;
  // Every sampled row pays for this, so it takes one pass, whose floor rises with what it has found.
  double floor = -kLargestFloat;
  const auto bound = [&](int first, float* bounds) { kernels_.bound_scores(scores + first, bounds); };
  scan(num_tokens_, floor, bound, [&](int token) {
    if (!(scores[token] >= floor) || (size == count && scores[token] <= best[size - 1].score)) return;
    size += size < count;
    int place = size - 1;
    for (; place > 0 && best[place - 1].score < scores[token]; --place) best[place] = best[place - 1];
    best[place] = {scores[token], token};
    floor = std::max(best[0].score - kFarBehind, size == count ? best[size - 1].score : floor);
  });
  while (size && best[size - 1].score < floor) --size;
  return size && std::isfinite(best[0].score) ? size : 0;
}

std::pair<int, double> Sampler::guess(const float* logits, const int32_t* ids, int count, const RareTokens& rare,
                                      int64_t position, const std::vector<int>& earlier, SamplerScratch scratch) const {
  cpu::FloatModeGuard guard;
  const Choices choices{std::min(count, num_tokens_), ids, rare};
  const auto is_token = [&](int32_t token) { return token >= 0 && token < num_tokens_; };
  require(choices.size() > 0 && choices.size() <= num_tokens_ && std::all_of(rare.ids, rare.ids + rare.count, is_token),
          "a draft's tokens are out of range");
  std::copy_n(logits, choices.common, scratch.scores);
  kernels_.dot_rows(rare.rows, rare.count, rare.width, rare.hidden, scratch.scores + choices.common);
  for (float* score = scratch.scores + choices.common; score < scratch.scores + choices.size(); ++score)
    *score = rare.cap == 0 ? *score * rare.gain : rare.cap * std::tanh(*score * rare.gain / rare.cap);
  Counts times_generated = times_generated_;
  for (const int token : earlier)
    if (penalised_ && token >= 0) ++times_generated[token];
  adjust(choices, times_generated, scratch.scores);
  const int token = choose(choices, scratch.scores, position, scratch.candidates);
  if (token < 0) return {-1, 0};
  const int index = choices.index_of(token);
  require(index < choices.size(), "a draft's ids do not ascend");
  const double logprob = scratch.scores[index] - log_sum_exp(scratch.scores, choices.size());
  return {token, std::min(std::exp(logprob), 1.0)};
}

std::vector<int> Sampler::likeliest(const float* logits, int count, SamplerScratch scratch) const {
  if (count <= 0 || kernels_.argmax(logits, num_tokens_) < 0) return {};
  count = collect_best(kernels_, logits, num_tokens_, -kInfinity, count, scratch.candidates);
  std::sort(scratch.candidates, scratch.candidates + count, ranks_before);
  std::vector<int> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = scratch.candidates[i].token;
  return tokens;
}

double Sampler::log_sum_exp(const float* logits, int count) const {
  cpu::FloatModeGuard guard;
  const int best = kernels_.argmax(logits, count);
  if (best < 0) return std::numeric_limits<double>::quiet_NaN();
  return logits[best] + logarithm(kernels_.sum_exp(logits, count, logits[best], 1, is_universal_), is_universal_);
}

}  // namespace outrider
