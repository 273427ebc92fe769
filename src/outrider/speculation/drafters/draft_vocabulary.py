"""The tokens among which a head guesses."""

import numpy as np

from outrider.backends import Buffer, Guess, Shortlist
from outrider.runner import Runner, RunnerPlan
from outrider.speculation.drafter import Parts
from outrider.speculation.drafters.mtp_graphs import logits_graph, num_scored, scored_tokens
from outrider.speculation.drafters.rare_tokens import RareTokens
from outrider.speculation.proposer import Context, Draft
from outrider.state.plan import PlanItem

_RARE_ROWS = 512


class DraftVocabulary:
    """The tokens that every draft scores, and the rare ones that each sequence adds."""

    def __init__(self, parts: Parts, rare_rows: Buffer) -> None:
        """`rare_rows` is from `reserve_rare_rows`."""
        self._runner, self._rare_rows, self._added_tokens = parts.target, rare_rows, parts.added_tokens
        plan = parts.target.plan
        self.logits_graph, scores = logits_graph(plan), plan.circuit.draft_scoring
        self._shortlist = Shortlist(scores.shortlist, scores.lm_head.in_features) if scores.shortlist else None
        scored = scored_tokens(plan.circuit.draft_vocabulary, num_scored(plan))
        self._scored = scored[scored < parts.num_tokens]
        is_rare = np.full(parts.num_tokens, _num_rare_rows(plan) > 0)
        is_rare[self._scored] = False
        self._is_rare = is_rare.tobytes() if is_rare.any() else b""

    def new_rare_tokens(self, context: Context) -> RareTokens | None:
        rows = self._rare_rows[context._handle.slot]
        return RareTokens(rows, self._is_rare, self._added_tokens) if self._is_rare else None

    def guess(self, draft: Draft, rare_tokens: RareTokens | None) -> Guess:
        """Asks for a draft's next token."""
        context = draft.context
        extra = rare_tokens.update(context.tokens, self._runner) if rare_tokens else None
        return Guess(context._handle.sampler, draft.tokens, self._scored, extra, self._shortlist)


def plan_rare_rows(target: RunnerPlan) -> PlanItem:
    rows = _num_rare_rows(target)
    size_bytes = target.capacity.max_seqs * rows * target.circuit.draft_scoring.width * 2
    return PlanItem("draft_vocab", size_bytes, f"{rows} rare tokens per slot", is_on_gpu=bool(target.gpu))


def reserve_rare_rows(runner: Runner) -> Buffer:
    """[slots, rare rows, width] in bf16"""
    plan, memory = runner.plan, runner.memory
    shape = plan.capacity.max_seqs, _num_rare_rows(plan), plan.circuit.draft_scoring.width
    return memory.view(memory.reserve(plan_rare_rows(plan).bytes), np.uint16, *shape)


def _num_rare_rows(target: RunnerPlan) -> int:
    return min(_RARE_ROWS, target.circuit.draft_scoring.lm_head.num_rows - num_scored(target))
