#include "dispatch.h"

#include <algorithm>
#include <stdexcept>

#include "isas.h"

namespace outrider {

// cmake/kernel_sets.cmake writes built_sets.inc, with a line for each set that it compiles.
#define OUTRIDER_BUILT(isa, is_spare) extern const KernelSet isa##_kernels;
#include "built_sets.inc"
#undef OUTRIDER_BUILT

namespace {

struct BuiltSet {
  const KernelSet* kernels;
  bool is_spare;
};

const BuiltSet kBuiltSets[] = {
#define OUTRIDER_BUILT(isa, is_spare) {&isa##_kernels, is_spare},
#include "built_sets.inc"
#undef OUTRIDER_BUILT
};

const KernelSet* find_built(const std::string& name) {
  for (const BuiltSet& set : kBuiltSets)
    if (name == set.kernels->name) return set.kernels;
  return nullptr;
}

const KernelSet& find_kernel_set(const std::string& isa, bool is_universal) {
  const std::vector<std::string> supported = supported_isas();
  if (std::find(supported.begin(), supported.end(), isa) == supported.end())
    throw std::invalid_argument("this processor cannot run the kernel set " + isa);
  const KernelSet* kernels = find_built(is_universal && isa == "portable" ? "portable_fused" : isa);
  if (!kernels) throw std::invalid_argument("the kernel set " + isa + " was not built: see OUTRIDER_KERNELS");
  return *kernels;
}

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
  for (const std::string& isa : supported_isas())
    if (const KernelSet* kernels = find_built(isa)) sets.push_back(kernels);
  return sets;
}

std::vector<std::string> spare_isas() {
  std::vector<std::string> names;
  for (const BuiltSet& set : kBuiltSets)
    if (set.is_spare) names.push_back(set.kernels->name);
  return names;
}

Device::Device(const std::string& name, int threads, bool universal)
    : isa(name), is_universal(universal), kernels(find_kernel_set(name, universal)), pool(threads) {}

}  // namespace outrider
