// A memory of what a model said, and nearly said, from which drafts are guessed.
//
// It is a ring of records, each a context and the best few tokens after it. Hash chains lead from a context to the
// latest records that are like it. Those vote for their tokens, by how closely their contexts match.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "sampler.h"

namespace outrider {

constexpr int kRivals = 8;

// The best tokens of a row, the best first, and then zeros. Each is (token + 1) << 8, plus how far its score is behind.
using Rivals = std::array<uint32_t, kRivals>;
constexpr float kStepsPerNat = 32;
inline int token_of(uint32_t rival) { return static_cast<int>(rival >> 8) - 1; }
inline int steps_behind(uint32_t rival) { return rival & 0xff; }

// The sequence that a memory follows.
struct Trail {
  // A token that has come up in it. Of two with the same place, the later stays.
  struct Mention {
    int32_t token = -1;
    bool was_said = false;
    uint8_t times_nearly_said = 0;
  };
  static constexpr int kMentions = 2048;

  std::vector<int32_t> tokens;  // its last few hundred
  int64_t length;
  SamplingRule rule;     // but for bias and penalties, which the records have had
  uint32_t author;       // tells its own records from others'
  Rivals last_rivals{};  // of its last token
  std::vector<Mention> mentions = std::vector<Mention>(kMentions);
};

class DraftMemory {
 public:
  static constexpr int kSingleTokens = 13, kHashes = 16, kLongestContext = 160, kPromptRecords = 128;
  static constexpr int kTailTokens = kLongestContext + kPromptRecords;  // all that it reads of a sequence

  struct Context {
    // Of each of the last 13 tokens, the latest first, and then of the last 24, 64 and 160 together.
    std::array<uint16_t, kHashes> hashes;
    // Of the tokens that the last one beat, the best first, and then zeros. They tell in what sense it was meant.
    std::array<uint16_t, kRivals - 1> beaten;
  };

  // A file has these bytes.
  struct Record {
    Context context;
    uint16_t is_prompt;
    Rivals rivals;
  };
  static_assert(sizeof(Record) == 80);

  static size_t capacity(size_t bytes);

  // `pages` are zeroed, and outlive it.
  DraftMemory(uint8_t* pages, size_t bytes, int num_tokens);

  // Starts to follow a prompt of `length` tokens, which ends with `tail`, and remembers its end.
  Trail start(const std::vector<int32_t>& tail, int64_t length, SamplingRule rule);

  // Remembers a step, and moves the trail past its `picks`. Row i followed the first i `drafts`; if it has no
  // `rivals`, its pick stands for them.
  void learn(Trail& trail, const std::vector<int32_t>& picks, const std::vector<int32_t>& drafts,
             const std::vector<std::vector<Candidate>>& rivals);

  // Up to `most` tokens to follow the trail and the `earlier` guesses, each with its chance if those before it are
  // right. They end where their joint chance falls below `least_chance`.
  std::vector<std::pair<int, double>> guess(const Trail& trail, const std::vector<int32_t>& earlier, int most,
                                            double least_chance) const;

  size_t size() const { return size_; }

  // Copies out the latest `count` records, the oldest first.
  void save(uint8_t* out, size_t count) const;

  // Adds records. Throws std::invalid_argument, and adds none, if any names a token that the model lacks.
  void load(const uint8_t* records, size_t count);

 private:
  static constexpr int kChains = 6;

  // Records are numbered as they come, modulo 2^32. A number may be stale or of another context, so each is checked.
  struct Links {
    std::array<uint32_t, kChains> earlier;
    uint32_t author;
  };

  struct Bucket {
    std::array<uint32_t, kChains> latest;
    uint32_t times_best;  // how many records have one of its tokens as their best
  };

  class Election;

  static Context context_of(const std::vector<int32_t>& tokens, const Rivals& last_rivals);
  bool is_token(int token) const { return token >= 0 && token < num_tokens_; }
  size_t place_of(size_t age) const { return next_place_ + (age > next_place_ ? capacity_ : 0) - age; }
  Bucket& bucket(uint64_t key) const;
  void add(const Record& record, uint32_t author);
  // Adds the ages of up to `most` records of a chain.
  void follow(int chain, const Context& context, int most, std::vector<uint32_t>& ages) const;
  // The ages of the records that are like this context. The latest is of age 1.
  std::vector<uint32_t> find(const Context& context) const;

  size_t capacity_, num_buckets_;
  Record* records_;
  Links* links_;
  Bucket* buckets_;
  int num_tokens_;
  size_t size_ = 0, next_place_ = 0;
  uint32_t next_number_ = 1;
};

}  // namespace outrider
