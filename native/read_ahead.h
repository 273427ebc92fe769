// Asks the system to read parts of a mapped file.
#pragma once

#include <cstddef>
#include <vector>

namespace outrider {

struct ByteRange {
  const void* data;
  size_t bytes;
};

// Starts to read those pages that are not in memory. It is only a hint, so a failure costs nothing but time.
void read_ahead(const std::vector<ByteRange>& ranges);

}  // namespace outrider
