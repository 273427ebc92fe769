// One kernel set: all the kernels, for one instruction set. This file is compiled once for each.
#include "dispatch.h"
#include "kernels/attention.h"
#include "kernels/causal_conv.h"
#include "kernels/choose_keys.h"
#include "kernels/delta_rule.h"
#include "kernels/embed.h"
#include "kernels/experts.h"
#include "kernels/item_attention.h"
#include "kernels/logits.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/repack.h"
#include "kernels/route.h"
#include "kernels/rowwise.h"

#define OUTRIDER_JOIN(a, b) a##b
#define OUTRIDER_SET(isa) OUTRIDER_JOIN(isa, _kernels)
#define OUTRIDER_QUOTE(text) #text
#define OUTRIDER_NAME(isa) OUTRIDER_QUOTE(isa)

namespace outrider {

static void execute_any(const Instruction& instruction, const Step& step, Worker& worker) {
  std::visit([&](const auto& op) { OUTRIDER_ISA::execute(op, step, worker); }, instruction);
}

extern const KernelSet OUTRIDER_SET(OUTRIDER_ISA) = {
    OUTRIDER_NAME(OUTRIDER_ISA), OUTRIDER_ISA::kPanelOutputs, OUTRIDER_ISA::level_offset, execute_any,
    OUTRIDER_ISA::pack,          OUTRIDER_ISA::repack,        OUTRIDER_ISA::argmax,       OUTRIDER_ISA::sum_exp,
    OUTRIDER_ISA::bound_scores,  OUTRIDER_ISA::bound_race,    OUTRIDER_ISA::dot_rows};

}  // namespace outrider
