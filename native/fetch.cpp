#include "fetch.h"

#include <algorithm>

#include "program.h"

namespace outrider {

Fetch::Fetch(std::vector<MappedWeight> weights, Check check) : weights_(std::move(weights)), check_(std::move(check)) {
  require(!weights_.empty(), "nothing to fetch");
  for (const MappedWeight& weight : weights_) {
    require(weight.bytes > 0 && weight.part_bytes > 0, "an empty part");
    const size_t parts = (weight.bytes - 1) / weight.part_bytes + 1;
    require(is_checked_.empty() || parts == is_checked_.size(), "unequal counts of parts");
    is_checked_.resize(parts);
  }
}

void Fetch::fetch_experts(const Rows& routes, int rows) {
  wanted_.clear();
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < routes.width / 2; ++i) {
      const float number = routes[row][i];
      wanted_.push_back(number >= 0 && number < is_checked_.size() ? static_cast<int>(number) : 0);  // as the kernel
    }
  }
  fetch_wanted();
}

void Fetch::fetch_tokens(const Step& step, int tokens_per_part) {
  wanted_.clear();
  for (const int token : step.tokens) wanted_.push_back(token / tokens_per_part);
  fetch_wanted();
}

void Fetch::fetch_ngrams(const NgramEmbed& op, const Step& step, int rows_per_part) {
  wanted_.clear();
  for (int row = 0; row < step.rows; ++row)
    for (int head = 0; head < op.heads(); ++head)
      wanted_.push_back(op.table_row(step.tokens[row], row, head) / rows_per_part);
  fetch_wanted();
}

void Fetch::fetch_wanted() {
  std::sort(wanted_.begin(), wanted_.end());
  wanted_.erase(std::unique(wanted_.begin(), wanted_.end()), wanted_.end());
  if (wanted_.empty()) return;
  require(wanted_.front() >= 0 && wanted_.back() < static_cast<int64_t>(is_checked_.size()), "a part is out of range");
  ranges_.clear();
  for (const MappedWeight& weight : weights_) {
    for (const int part : wanted_) {
      const int64_t start = part * weight.part_bytes;
      ranges_.push_back({weight.data + start, static_cast<size_t>(std::min(weight.part_bytes, weight.bytes - start))});
    }
  }
  read_ahead(ranges_);
  wanted_.erase(std::remove_if(wanted_.begin(), wanted_.end(), [&](int part) { return is_checked_[part]; }),
                wanted_.end());
  if (!wanted_.empty()) check_(wanted_);
  for (const int part : wanted_) is_checked_[part] = true;
}

}  // namespace outrider
