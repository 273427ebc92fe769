"""Drafts with an assistant, which reads the target's K and V, and so has none of its own to keep or to cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outrider.backends import Batch, Chunk
from outrider.circuit import DRAFT, Circuit, Graph
from outrider.runner import Capacity
from outrider.speculation.drafter import Drafter, Outcome, Parts
from outrider.speculation.drafters.draft_vocabulary import DraftVocabulary, reserve_rare_rows
from outrider.speculation.drafters.head_spec import HeadSpec
from outrider.speculation.drafters.mtp_graphs import scoring_graphs
from outrider.speculation.drafters.rare_tokens import RareTokens
from outrider.speculation.proposer import Context, Draft
from outrider.state.plan import HIDDEN_POOL


@dataclass(frozen=True)
class AssistantSpec(HeadSpec):
    """Chosen when the circuit's head has scores of its own, and guesses one token at a time."""

    mode = None
    label = "assistant"

    @staticmethod
    def serves(circuit: Circuit) -> bool:
        return bool(circuit.draft_scores) and not circuit.draft_block

    @staticmethod
    def default_vocab(circuit: Circuit) -> int:
        """Its LM head is narrow, and its models' digits and punctuation have the highest ids."""
        return circuit.vocab_size

    def target_graphs(self, circuit: Circuit, capacity: Capacity) -> Mapping[str, tuple[Graph, int]]:
        assert circuit.draft
        return {DRAFT: (circuit.draft, capacity.max_seqs), **scoring_graphs(circuit, self.vocab, capacity.max_seqs)}

    def build(self, parts: Parts) -> Drafter:
        return AssistantDrafter(parts)


@dataclass
class _Progress:
    rare_tokens: RareTokens | None
    has_hidden: bool = False  # a sequence that resumes from the cache has none until its first step


class AssistantDrafter(Drafter):
    """Runs the assistant, from the hidden state of the last token that the target was fed."""

    reads_hidden = False  # but for a chunk's last, which every step computes

    def __init__(self, parts: Parts) -> None:
        self._runner = runner = parts.target
        self._vocabulary, self._width = DraftVocabulary(parts, reserve_rare_rows(runner)), runner.plan.circuit.width
        slots = runner.plan.capacity.max_seqs
        self._hidden = runner.memory.view(runner.pools[HIDDEN_POOL], np.float32, slots, -1, self._width)

    def new_state(self, context: Context) -> _Progress:
        return _Progress(self._vocabulary.new_rare_tokens(context))

    def after_verify(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if len(outcome.hidden):
                self._runner.memory.copy(outcome.hidden[-1], self._hidden[outcome.context._handle.slot, 0])
                outcome.context.state.has_hidden = True

    def propose(self, drafts: Sequence[Draft]) -> None:
        drafts = [draft for draft in drafts if draft.context.state.has_hidden]
        hidden = [self._hidden[draft.context._handle.slot, :1] for draft in drafts]
        while drafts:
            wanted = [self._vocabulary.guess(draft, draft.context.state.rare_tokens) for draft in drafts]
            # The noise is that of the guess's own position, which its row does not have.
            wanted = [guess._replace(ahead=1 + len(guess.earlier)) for guess in wanted]
            batch = Batch(list(map(_row, drafts)), wanted, DRAFT, hidden, self._vocabulary.logits_graph)
            going_on, hidden = [], []
            for draft, output in zip(drafts, self._runner.step(batch), strict=True):
                for guess in output.picks:
                    draft.add(guess.token, guess.confidence)
                if output.picks and draft.wants_more:
                    going_on.append(draft)
                    hidden.append(output.hidden[:, -self._width :])
            drafts = going_on


def _row(draft: Draft) -> Chunk:
    """It lies at the position of the target's last key."""
    handle, position = draft.context._handle, len(draft.context.tokens) - 2
    return Chunk(
        (draft.tokens or draft.context.tokens)[-1:], position, handle.slot, handle.blocks, position, position + 1
    )
