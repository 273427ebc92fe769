#include "read_ahead.h"

#ifdef _WIN32

#include <windows.h>

namespace outrider {

// One call for all, as only the ranges of one call are read side by side.
void read_ahead(const std::vector<ByteRange>& ranges) {
  static_assert(sizeof(ByteRange) == sizeof(WIN32_MEMORY_RANGE_ENTRY) &&
                offsetof(ByteRange, bytes) == offsetof(WIN32_MEMORY_RANGE_ENTRY, NumberOfBytes));
  auto* entries = reinterpret_cast<WIN32_MEMORY_RANGE_ENTRY*>(const_cast<ByteRange*>(ranges.data()));
  PrefetchVirtualMemory(GetCurrentProcess(), ranges.size(), entries, 0);
}

}  // namespace outrider

#else

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace outrider {
namespace {

#ifdef __linux__
using PageFlags = unsigned char;
#else
using PageFlags = char;
#endif

constexpr uintptr_t kWindowBytes =
    128 << 10;  // Linux cuts a longer request down to the disk's limit, which may be this
constexpr uintptr_t kPagesAtOnce = 1024;

void read_range(const ByteRange& range) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE), window_pages = std::max<uintptr_t>(1, kWindowBytes / page);
  const uintptr_t address = reinterpret_cast<uintptr_t>(range.data), end = (address + range.bytes + page - 1) / page;
  for (uintptr_t first = address / page; first < end; first += kPagesAtOnce) {
    const uintptr_t count = std::min(kPagesAtOnce, end - first);
    PageFlags flags[kPagesAtOnce] = {};
    mincore(reinterpret_cast<void*>(first * page), count * page, flags);
    for (uintptr_t at = 0; at < count; ++at) {
      if (flags[at] & 1) continue;
      const uintptr_t pages = std::min(window_pages, count - at);
      madvise(reinterpret_cast<void*>((first + at) * page), pages * page, MADV_WILLNEED);
      at += pages - 1;
    }
  }
}

}  // namespace

void read_ahead(const std::vector<ByteRange>& ranges) {
  for (const ByteRange& range : ranges) read_range(range);
}

}  // namespace outrider

#endif
