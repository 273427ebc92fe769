#include "program.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

namespace outrider {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

static bool all_below(const std::vector<int32_t>& indices, int limit) {
  return std::all_of(indices.begin(), indices.end(), [&](int32_t index) { return index >= 0 && index < limit; });
}

void Program::check(const Step& step) const {
  require(step.rows >= 0 && step.rows <= limits.rows, "the step has too many rows");
  require(!limits.needs_chunks || static_cast<int>(step.tokens.size()) == step.rows, "the program needs chunks");
  require(all_below(step.tokens, limits.tokens), "a token is out of range");
  require(all_below(step.blocks, limits.blocks), "a block is out of range");
  for (const Chunk& chunk : step.chunks) {
    require(!limits.needs_blocks || chunk.num_blocks >= ceil_div(chunk.end(), kBlockTokens), "a block table is short");
    if (!limits.needs_slots) continue;
    require(chunk.slot >= 0 && chunk.slot < limits.slots, "a slot is out of range");
    require(0 <= chunk.committed && chunk.committed <= std::min(chunk.start, chunk.commit_to) &&
                chunk.commit_to <= chunk.end(),
            "a slot must commit forward, and within its chunk");
    require(std::max(chunk.start - chunk.committed, chunk.end() - chunk.commit_to) <= limits.log_rows,
            "the uncommitted rows do not fit the log");
  }
}

void Program::run(const Step& step) {
  using Clock = std::chrono::steady_clock;
  check(step);
  device_.pool.run([&](Worker& worker) {
    const bool timed = worker.is_leader() && seconds_.size() == instructions_.size();
    for (size_t i = 0; i < instructions_.size(); ++i) {
      const auto began = timed ? Clock::now() : Clock::time_point{};
      device_.kernels.execute(instructions_[i], step, worker);
      if (timed) seconds_[i] += std::chrono::duration<double>(Clock::now() - began).count();
    }
  });
}

std::vector<double> Program::take_seconds() {
  std::vector<double> taken(instructions_.size());
  taken.swap(seconds_);
  return taken;
}

}  // namespace outrider
