// The draft memory's records and their index. draft_votes.cpp makes guesses of them.
#include "draft_memory.h"

#include <algorithm>
#include <cstring>

#include "noise.h"
#include "program.h"

namespace outrider {
namespace {

using Context = DraftMemory::Context;

// The records whose contexts begin alike.
struct Chain {
  int hashes, beaten;  // how many of each they share
  int most;            // how many of them, the latest first, may vote

  uint64_t key(const Context& context) const {
    uint64_t sum = 0;
    for (int i = 0; i < hashes; ++i) sum = (sum + context.hashes[i]) * kNoiseStride;
    for (int i = 0; i < beaten; ++i) sum = (sum + context.beaten[i]) * kNoiseStride;
    return sum;
  }

  bool joins(const Context& a, const Context& b) const {
    return std::equal(a.hashes.data(), a.hashes.data() + hashes, b.hashes.data()) &&
           std::equal(a.beaten.data(), a.beaten.data() + beaten, b.beaten.data());
  }
};

constexpr Chain kChainTable[] = {{14, 0, 8}, {6, 0, 6}, {3, 0, 8}, {2, 0, 16}, {1, 1, 12}, {1, 0, 32}};
constexpr size_t kEnoughRecords = 24;
constexpr int kRecordsPerStandIn = 6;
constexpr int kRecordsPerBucket = 2;
constexpr size_t kMostRecords = size_t{1} << 30;

uint32_t rival_of(int32_t token, uint32_t steps) { return static_cast<uint32_t>(token + 1) << 8 | steps; }

// Zero is for no token.
uint16_t hash_of(int64_t token) { return static_cast<uint16_t>((token + 1) ^ ((token + 1) >> 16) * 40503); }

Trail::Mention& mention(Trail& trail, int32_t token) {
  Trail::Mention& found = trail.mentions[static_cast<uint32_t>(token) % Trail::kMentions];
  return found.token == token ? found : found = {token};
}

void note_pick(Trail& trail, int32_t pick, const Rivals& rivals) {
  for (const uint32_t rival : rivals) {
    if (!rival || token_of(rival) == pick) continue;
    uint8_t& times = mention(trail, token_of(rival)).times_nearly_said;
    times += times < UINT8_MAX;
  }
  mention(trail, pick).was_said = true;
  trail.last_rivals = rivals;
}

}  // namespace

Context DraftMemory::context_of(const std::vector<int32_t>& tokens, const Rivals& last_rivals) {
  constexpr int kSpans[] = {24, 64, kLongestContext};
  Context context{};
  uint64_t running = 0;
  for (int back = 0, span = 0, size = static_cast<int>(tokens.size()); back < kLongestContext; ++back) {
    const int64_t token = back < size ? tokens[size - 1 - back] : -1;
    running = (running + token) * kNoiseStride;
    if (back < kSingleTokens) context.hashes[back] = hash_of(token);
    if (back + 1 == kSpans[span]) context.hashes[kSingleTokens + span++] = static_cast<uint16_t>(mix(running));
  }
  size_t count = 0;
  for (const uint32_t rival : last_rivals) {
    const uint16_t hash = hash_of(token_of(rival));
    if (hash != context.hashes[0] && count < context.beaten.size()) context.beaten[count++] = hash;
  }
  return context;
}

size_t DraftMemory::capacity(size_t bytes) {
  constexpr size_t kBucketBytes = kRecordsPerBucket * (sizeof(Record) + sizeof(Links)) + sizeof(Bucket);
  return std::min(bytes / kBucketBytes * kRecordsPerBucket, kMostRecords);
}

DraftMemory::DraftMemory(uint8_t* pages, size_t bytes, int num_tokens)
    : capacity_(capacity(bytes)),
      num_buckets_(capacity_ / kRecordsPerBucket),
      records_(reinterpret_cast<Record*>(pages)),
      links_(reinterpret_cast<Links*>(records_ + capacity_)),
      buckets_(reinterpret_cast<Bucket*>(links_ + capacity_)),
      num_tokens_(std::min(num_tokens, (1 << 24) - 1)) {
  static_assert(std::size(kChainTable) == kChains);
  require(capacity_ > 0, "a draft memory is too small");
}

Trail DraftMemory::start(const std::vector<int32_t>& tail, int64_t length, SamplingRule rule) {
  Trail trail{{}, length, std::move(rule), next_number_};
  for (const int32_t token : tail) {
    if (tail.size() - trail.tokens.size() <= kPromptRecords && is_token(token)) {
      const Record record{context_of(trail.tokens, {}), true, {rival_of(token, 0)}};
      // Most of a prompt has come before: its template, its earlier turns. That must not crowd out the answers.
      const auto is_same = [&](uint32_t age) {
        const Record& other = records_[place_of(age)];
        return token_of(other.rivals[0]) == token && Chain{kSingleTokens, 0, 0}.joins(record.context, other.context);
      };
      const std::vector<uint32_t> ages = find(record.context);
      if (std::none_of(ages.begin(), ages.end(), is_same)) add(record, trail.author);
    }
    trail.tokens.push_back(token);
    note_pick(trail, token, {});
  }
  return trail;
}

void DraftMemory::learn(Trail& trail, const std::vector<int32_t>& picks, const std::vector<int32_t>& drafts,
                        const std::vector<std::vector<Candidate>>& rivals) {
  std::vector<int32_t>& tokens = trail.tokens;
  const size_t known = tokens.size();
  Rivals last = trail.last_rivals;
  for (size_t row = 0; row < std::max(picks.size(), std::min(rivals.size(), drafts.size() + 1)); ++row) {
    if (row) tokens.push_back(row < picks.size() ? picks[row - 1] : drafts[row - 1]);
    Record record{context_of(tokens, last), false, {}};
    int count = 0;
    for (size_t i = 0; row < rivals.size() && i < rivals[row].size() && count < kRivals; ++i) {
      const auto [score, token] = rivals[row][i];
      const float steps = (rivals[row][0].score - score) * kStepsPerNat + 0.5f;
      if (is_token(token) && steps >= 0 && steps < 256) record.rivals[count++] = rival_of(token, steps);
    }
    const auto is_pick = [&](uint32_t rival) { return token_of(rival) == picks[row]; };
    if (row < picks.size() && is_token(picks[row]) &&
        std::none_of(record.rivals.begin(), record.rivals.end(), is_pick)) {
      // A pick from the tail counts as level with the last rival.
      const int steps = count ? steps_behind(record.rivals[count - 1]) : 0;
      count = std::min(count + 1, kRivals);
      record.rivals[count - 1] = rival_of(picks[row], steps);
    }
    if (count) add(record, trail.author);
    if (row < picks.size()) note_pick(trail, picks[row], record.rivals);
    last = record.rivals;
  }
  tokens.resize(known);
  tokens.insert(tokens.end(), picks.begin(), picks.end());
  if (tokens.size() > kTailTokens) tokens.erase(tokens.begin(), tokens.end() - kLongestContext);
  trail.length += picks.size();
}

void DraftMemory::save(uint8_t* out, size_t count) const {
  for (size_t age = count; age > 0; --age, out += sizeof(Record))
    std::memcpy(out, &records_[place_of(age)], sizeof(Record));
}

void DraftMemory::load(const uint8_t* records, size_t count) {
  const auto read = [&](size_t index) {
    Record record;
    std::memcpy(&record, records + index * sizeof(Record), sizeof(Record));
    return record;
  };
  const size_t first = count - std::min(count, capacity_);
  for (size_t index = first; index < count; ++index)
    for (const uint32_t rival : read(index).rivals)
      require(!rival || is_token(token_of(rival)), "It names a token that the model does not have.");
  for (size_t index = first; index < count; ++index) add(read(index), 0);
}

DraftMemory::Bucket& DraftMemory::bucket(uint64_t key) const { return buckets_[(mix(key) >> 32) * num_buckets_ >> 32]; }

void DraftMemory::add(const Record& record, uint32_t author) {
  if (size_ == capacity_) --bucket(token_of(records_[next_place_].rivals[0])).times_best;
  ++bucket(token_of(record.rivals[0])).times_best;
  records_[next_place_] = record;
  Links& links = links_[next_place_];
  links.author = author;
  for (int chain = 0; chain < kChains; ++chain)
    links.earlier[chain] = std::exchange(bucket(kChainTable[chain].key(record.context)).latest[chain], next_number_);
  ++next_number_;
  next_place_ = (next_place_ + 1) % capacity_;
  size_ = std::min(size_ + 1, capacity_);
}

void DraftMemory::follow(int index, const Context& context, int most, std::vector<uint32_t>& ages) const {
  const Chain& chain = kChainTable[index];
  uint32_t number = bucket(chain.key(context)).latest[index], last_age = 0;
  // Other contexts share the bucket, so it may take more steps than it finds records.
  for (int steps = 0, found = 0; steps < 2 * chain.most && found < most; ++steps) {
    const uint32_t age = next_number_ - number;
    if (age <= last_age || age > size_) break;
    const size_t place = place_of(last_age = age);
    number = links_[place].earlier[index];
    if (chain.joins(context, records_[place].context)) ++found, ages.push_back(age);
  }
}

std::vector<uint32_t> DraftMemory::find(const Context& context) const {
  std::vector<uint32_t> ages;
  for (int index = 0; index < kChains; ++index)
    if (!kChainTable[index].beaten || context.beaten[0]) follow(index, context, kChainTable[index].most, ages);
  // Of a rare token little is known, so the tokens that it beat stand in for it.
  Context other = context;
  for (size_t i = 0; i < context.beaten.size() && context.beaten[i] && ages.size() < kEnoughRecords; ++i) {
    other.hashes[0] = context.beaten[i];
    follow(kChains - 1, other, kRecordsPerStandIn, ages);
  }
  std::sort(ages.begin(), ages.end());
  ages.erase(std::unique(ages.begin(), ages.end()), ages.end());
  return ages;
}

}  // namespace outrider
