// Brings in the parts of mapped weights that a step is about to read.
#pragma once

#include <functional>
#include <vector>

#include "instructions.h"
#include "read_ahead.h"
#include "step.h"

namespace outrider {

// A weight that is mapped from a file, in equal parts: a stack's members, or runs of a table's rows.
struct MappedWeight {
  const uint8_t* data;
  int64_t bytes, part_bytes;  // the last part may be short
};

// Asks the system for all the parts at once, which a disk serves far faster than one page fault after another.
class Fetch {
 public:
  using Check = std::function<void(const std::vector<int>& parts)>;

  // The weights have equally many parts. `check` gets each part before its first use, and may throw.
  Fetch(std::vector<MappedWeight> weights, Check check);

  void fetch_experts(const Rows& routes, int rows);
  void fetch_tokens(const Step& step, int tokens_per_part);
  void fetch_ngrams(const NgramEmbed& op, const Step& step, int rows_per_part);

 private:
  void fetch_wanted();

  std::vector<MappedWeight> weights_;
  Check check_;
  std::vector<bool> is_checked_;
  std::vector<int> wanted_;
  std::vector<ByteRange> ranges_;
};

}  // namespace outrider
