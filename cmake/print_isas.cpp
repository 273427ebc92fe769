// Prints the kernel sets that this processor runs, as a CMake list.
#include <cstdio>

#include "../native/isas.h"

int main() {
  const char* separator = "";
  for (const std::string& isa : outrider::supported_isas()) {
    std::printf("%s%s", separator, isa.c_str());
    separator = ";";
  }
}
