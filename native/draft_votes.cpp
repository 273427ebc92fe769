// The draft memory's guesses: the records that are like a context vote for the token after it.
#include <algorithm>
#include <cmath>

#include "cpu.h"
#include "draft_memory.h"

namespace outrider {
namespace {

using Context = DraftMemory::Context;

constexpr int kGrades = 6;
constexpr int kGradeOfLength[] = {0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5};  // by the last tokens that are equal

// Terms of a logarithm, unless said. They were fitted by replaying a small model's greedy answers.
struct Weights {
  // Of a record's vote.
  float by_grade[kGrades] = {-3.95, -1.75, -0.7, -0.2, 0.05, 1.1};
  float crowd = -0.5;  // times the logarithm of how many records have its grade
  float own = 2.05, own_prompt = -0.3, other_prompt = -2.9;
  float own_and_recent = -0.5;                  // among the last 7 records
  float resumes = 0.4;                          // its context is equal again just before the first token that differs
  float equal_earlier = 0.4;                    // for each token before that one which is equal, up to 6
  float beaten_first = 0.9;                     // for each of the first three beaten tokens that it shares
  float beaten_any = 0.3;                       // for each of all
  float beaten_guessed = 0.35;                  // a factor on those two, where the last token is itself a guess
  float sharpness = 0.95, own_sharpness = 1.2;  // factors on its rivals' scores
  // Of a token's chance, beside its votes.
  float common = 0.23;       // times the logarithm of how often it was best
  float said = 1.1;          // in that term's place, if the sequence has it
  float nearly_said = 0.15;  // times the logarithm of how often, in this sequence
  float just_beaten = 0.85, just_said = -0.6;
  float voters = 0.25;  // times the logarithm of how many records of other sequences name it
  float noise = 0.45;   // times the sampler's, which tells less the vaguer the votes are
  // Of the chance that it is none of them.
  float unknown = 1.4, unknown_guessed = -0.2;
  float unknown_by_votes = 0.66;  // times the logarithm of all votes
  float unknown_by_temperature = 0.8;
};
constexpr Weights kWeights;

// A record with nearly all of the context's hashes is from the same passage, and its rivals are almost the target's.
struct Likeness {
  float weight, sharpness, sureness;
};
constexpr int kLeastEqual = 11;
constexpr Likeness kSamePassage[] = {{1, 1.5, 0.5}, {1.5, 2, 0.6}, {2, 2, 0.7},
                                     {4, 3, 0.88},  {6, 4, 0.95},  {8, 12, 0.99}};

constexpr float kPassageAge = -0.3;  // of two versions of a passage, the later is likelier to come again

constexpr int kFinalists = 16, kTallies = 1024;  // more than all voters' rivals
constexpr double kHottest = 4;

struct Ballot {
  const DraftMemory::Record* record;
  bool is_own;
  int grade;
  float weight, sharpness, sureness;
};

struct Tally {
  int token;
  float votes = 0;
  int voters = 0;
  float top_vote = 0;
  const Rivals* top_voter = nullptr;
  float score = 0;  // the logarithm of its chance, but for a constant
};

// How many of the first `count` hashes of `a` are among those of `b`.
template <class Hashes>
int count_shared(const Hashes& a, const Hashes& b, int count) {
  int shared = 0;
  for (int i = 0; i < count && a[i]; ++i)
    for (int j = 0; j < count; ++j) shared += a[i] == b[j];
  return std::min(shared, count);
}

// Its weight is a logarithm so far.
Ballot weigh(const DraftMemory::Record& record, const Context& context, bool is_own, bool follows_guess) {
  const Weights& w = kWeights;
  const auto &ours = context.hashes, &theirs = record.context.hashes;
  int length = 0, equal = 0, equal_earlier = 0;
  while (length < DraftMemory::kSingleTokens && ours[length] == theirs[length]) ++length;
  for (int i = 0; i < DraftMemory::kHashes; ++i) equal += ours[i] == theirs[i] && ours[i];
  for (int i = length + 1; i < DraftMemory::kSingleTokens; ++i) equal_earlier += ours[i] == theirs[i] && ours[i];
  const bool resumes = length + 1 < DraftMemory::kSingleTokens && ours[length + 1] == theirs[length + 1];
  const float beaten = w.beaten_first * count_shared(context.beaten, record.context.beaten, 3) +
                       w.beaten_any * count_shared(context.beaten, record.context.beaten, kRivals - 1);
  Ballot ballot{&record, is_own, kGradeOfLength[length], 0, is_own ? w.own_sharpness : w.sharpness, 0};
  ballot.weight = w.by_grade[ballot.grade] + w.resumes * resumes + w.equal_earlier * std::min(equal_earlier, 6) +
                  beaten * (follows_guess ? w.beaten_guessed : 1);
  if (is_own) ballot.weight += w.own;
  if (record.is_prompt) ballot.weight += is_own ? w.own_prompt : w.other_prompt;
  if (ours == theirs) equal = DraftMemory::kHashes;  // however short
  if (equal >= kLeastEqual) {
    const Likeness& likeness = kSamePassage[equal - kLeastEqual];
    ballot.weight += likeness.weight, ballot.sharpness = likeness.sharpness, ballot.sureness = likeness.sureness;
  }
  return ballot;
}

}  // namespace

// The vote on one token.
class DraftMemory::Election {
 public:
  Election(const DraftMemory& memory, const Trail& trail, const std::vector<int32_t>& tokens, const Rivals& last_rivals)
      : memory_(memory),
        trail_(trail),
        last_rivals_(last_rivals),
        position_(trail.length + tokens.size() - trail.tokens.size()),
        follows_guess_(position_ > trail.length),
        temperature_(trail.rule.top_k == 1 ? 0 : std::min(trail.rule.temperature, kHottest)) {
    const Context context = context_of(tokens, last_rivals);
    std::vector<Ballot> ballots;
    float crowds[kGrades] = {};
    for (const uint32_t age : memory.find(context)) {
      const size_t place = memory.place_of(age);
      const bool is_own = memory.links_[place].author == trail.author;
      Ballot& ballot = ballots.emplace_back(weigh(memory.records_[place], context, is_own, follows_guess_));
      if (is_own && age < 8) ballot.weight += kWeights.own_and_recent;
      if (ballot.sureness > 0) ballot.weight += kPassageAge * std::log(age / 1024.f);
      ++crowds[ballot.grade];
    }
    for (float& crowd : crowds) crowd = kWeights.crowd * std::log(std::max(crowd, 1.f));
    tallies_.reserve(ballots.size() * kRivals);
    for (const Ballot& ballot : ballots) count(ballot, std::exp(ballot.weight + crowds[ballot.grade]));
  }

  // The winner, or null, and its chance.
  std::pair<const Tally*, double> decide() {
    if (tallies_.empty()) return {nullptr, 0};
    const auto has_more_votes = [](const Tally& a, const Tally& b) {
      return a.votes > b.votes || (a.votes == b.votes && a.token < b.token);
    };
    const size_t finalists = std::min<size_t>(kFinalists, tallies_.size());
    std::partial_sort(tallies_.begin(), tallies_.begin() + finalists, tallies_.end(), has_more_votes);
    tallies_.resize(finalists, {0});

    const Weights& w = kWeights;
    const float sureness = sureness_ / total_;
    for (Tally& tally : tallies_)
      tally.score = std::log(tally.votes) + (1 - sureness) * (prior(tally) + w.noise * noise(tally.token));
    const Tally& winner = *std::max_element(tallies_.begin(), tallies_.end(),
                                            [](const Tally& a, const Tally& b) { return a.score < b.score; });
    double known = 0;
    for (const Tally& tally : tallies_) known += std::exp(tally.score - winner.score);
    const double unknown =
        std::exp(w.unknown + w.unknown_guessed * follows_guess_ + w.unknown_by_votes * std::log(total_ + 1.0) +
                 w.unknown_by_temperature * temperature_ - winner.score);
    return {&winner, std::min(sureness / known + (1 - sureness) / (known + unknown), 1.0)};
  }

 private:
  void count(const Ballot& ballot, float weight) {
    const Rivals& rivals = ballot.record->rivals;
    float shares[kRivals], sum = 0;
    int size = 0;
    for (; size < kRivals && rivals[size]; ++size) shares[size] = steps_behind(rivals[size]) / -kStepsPerNat;
    if (size && ballot.sureness > 0 && temperature_ > 0) {  // its scores are close enough to be sampled as the target's
      size = count_unfiltered(shares, size);
      for (int i = 0; i < size; ++i) shares[i] += noise(token_of(rivals[i]));
    }
    const float best = size ? *std::max_element(shares, shares + size) : 0;
    for (int i = 0; i < size; ++i) sum += shares[i] = std::exp(std::max(ballot.sharpness * (shares[i] - best), -40.f));
    for (int i = 0; i < size; ++i) {
      Tally& tally = tally_of(token_of(rivals[i]));
      const float vote = weight * shares[i] / sum;
      tally.votes += vote, tally.voters += !ballot.is_own;
      if (vote >= tally.top_vote) tally.top_vote = vote, tally.top_voter = &rivals;
    }
    total_ += weight, sureness_ += weight * ballot.sureness;
  }

  Tally& tally_of(int token) {
    for (uint32_t slot = token * 2654435761u >> 16;; ++slot) {
      uint16_t& number = numbers_[slot % kTallies];
      if (!number) tallies_.push_back({token}), number = static_cast<uint16_t>(tallies_.size());
      if (tallies_[number - 1].token == token) return tallies_[number - 1];
    }
  }

  // What speaks for a token, whatever the context.
  float prior(const Tally& tally) const {
    const Weights& w = kWeights;
    Trail::Mention mention = trail_.mentions[tally.token % Trail::kMentions];
    if (mention.token != tally.token) mention = {};
    const auto is_it = [&](uint32_t rival) { return token_of(rival) == tally.token; };
    const bool was_just_beaten = !follows_guess_ && std::any_of(last_rivals_.begin(), last_rivals_.end(), is_it);
    const std::vector<int32_t>& said = trail_.tokens;
    const bool was_just_said = std::count(said.end() - std::min<size_t>(said.size(), 2), said.end(), tally.token);
    return (mention.was_said ? w.said : w.common * std::log(1.f + memory_.bucket(tally.token).times_best)) +
           w.nearly_said * std::log(1.f + mention.times_nearly_said) + w.just_beaten * was_just_beaten +
           w.just_said * was_just_said + w.voters * std::log(1.f + tally.voters);
  }

  // What the sampler's noise is worth to a token here, as a logit.
  float noise(int token) const {
    return temperature_ > 0 ? temperature_ * gumbel_noise(trail_.rule.seed, position_, token) : 0;
  }

  // How many of these scores pass the sampler's top-k, top-p and min-p. They fall from 0.
  int count_unfiltered(const float* scores, int size) const {
    const SamplingRule& rule = trail_.rule;
    if (rule.top_k > 0) size = std::min(size, rule.top_k);
    const auto weight = [&](int i) { return std::exp(scores[i] / temperature_); };
    double mass = 0, kept_mass = 1;
    for (int i = 0; i < size; ++i) mass += weight(i);
    int kept = 1;
    while (kept < size && kept_mass < rule.top_p * mass && weight(kept) >= rule.min_p) kept_mass += weight(kept++);
    return kept;
  }

  const DraftMemory& memory_;
  const Trail& trail_;
  const Rivals last_rivals_;
  const int64_t position_;
  const bool follows_guess_;
  const double temperature_;
  std::vector<Tally> tallies_;
  std::array<uint16_t, kTallies> numbers_{};  // by a token's hash, one more than its tally's index
  float total_ = 0, sureness_ = 0;            // the votes, and the sum of each times its sureness
};

std::vector<std::pair<int, double>> DraftMemory::guess(const Trail& trail, const std::vector<int32_t>& earlier,
                                                       int most, double least_chance) const {
  cpu::FloatModeGuard guard;
  std::vector<std::pair<int, double>> guesses;
  std::vector<int32_t> tokens = trail.tokens;
  tokens.insert(tokens.end(), earlier.begin(), earlier.end());
  Rivals last_rivals = earlier.empty() ? trail.last_rivals : Rivals{};
  for (double joint_chance = 1; static_cast<int>(guesses.size()) < most;) {
    Election election(*this, trail, tokens, last_rivals);
    const auto [winner, chance] = election.decide();
    if (!winner || !((joint_chance *= chance) >= least_chance)) break;
    guesses.emplace_back(winner->token, chance);
    tokens.push_back(winner->token);
    last_rivals = *winner->top_voter;  // the best that is known of what it will beat
  }
  return guesses;
}

}  // namespace outrider
