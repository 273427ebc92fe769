"""Drafts with DFlash or one of its kin: one pass over the newest token and some masks gives a row for each guess.

The pass attends to K and V that are made of the target's hidden states, each filed under its token's position. A row
is scored only when its guess is wanted, since a correction depends on the guess before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outrider.backends import BLOCK_TOKENS, Batch, Buffer, Chunk
from outrider.circuit import DRAFT, Circuit, DraftBlock, Graph
from outrider.runner import Capacity, ModelState, RunnerPlan
from outrider.speculation.drafter import Drafter, Outcome, Parts
from outrider.speculation.drafters.draft_vocabulary import DraftVocabulary, reserve_rare_rows
from outrider.speculation.drafters.head_spec import HeadSpec
from outrider.speculation.drafters.head_state import BlockState
from outrider.speculation.drafters.mtp_graphs import DRAFT_KV, scoring_graphs
from outrider.speculation.drafters.rare_tokens import RareTokens
from outrider.speculation.proposer import Context, Draft
from outrider.state.plan import HIDDEN_POOL, PlanItem

DRAFT_LINK = "draft_link"


@dataclass(frozen=True)
class BlockSpec(HeadSpec):
    """Chosen when the circuit's head guesses in blocks."""

    mode = None
    label = "dflash"

    @staticmethod
    def serves(circuit: Circuit) -> bool:
        return bool(circuit.draft_block)

    def target_graphs(self, circuit: Circuit, capacity: Capacity) -> Mapping[str, tuple[Graph, int]]:
        assert circuit.draft
        assert circuit.draft_block
        block, seqs = circuit.draft_block, capacity.max_seqs
        return {
            DRAFT: (circuit.draft, seqs * _block_rows(block, capacity)),
            DRAFT_KV: (block.context, capacity.step_rows + seqs * (capacity.max_draft_tokens + 2)),
            DRAFT_LINK: (block.link, seqs),
            **scoring_graphs(circuit, self.vocab, seqs),
        }

    def plan(self, target: RunnerPlan) -> list[PlanItem]:
        return [*super().plan(target), _plan_carry(target)]

    def build(self, parts: Parts) -> Drafter:
        return BlockDrafter(parts)


@dataclass
class _Progress:
    """How far one sequence's K and V reach."""

    num_stored: int
    rare_tokens: RareTokens | None
    num_waiting: int = 0  # the hidden states after those


class BlockDrafter(Drafter):
    """Runs the head. The target's hidden states wait until a draft or the cache needs their K and V."""

    def __init__(self, parts: Parts) -> None:
        self._runner = runner = parts.target
        circuit, slots, memory = runner.plan.circuit, runner.plan.capacity.max_seqs, runner.memory
        assert circuit.draft_block
        self._block, self._width = circuit.draft_block, circuit.width
        self._rows = _block_rows(self._block, runner.plan.capacity)
        self.block_size = self._rows - self._block.first_guess
        self._vocabulary = DraftVocabulary(parts, reserve_rare_rows(runner))
        self._waiting = memory.view(runner.pools[HIDDEN_POOL], np.float32, slots, -1, circuit.draft_width)
        carry = memory.reserve(_plan_carry(runner.plan).bytes)
        self._carry = memory.view(carry, np.float32, slots, len(carry) // 4 // slots)
        pools = (pool for pool in runner.plan.state.items if pool.graph == DRAFT and not pool.is_paged)
        self._windows = [runner.pools[pool.name] for pool in pools]

    def cached_states(self, target: ModelState) -> list[ModelState]:
        return [BlockState(self._runner, target)]

    def new_state(self, context: Context) -> _Progress:
        return _Progress(context._handle.num_cached, self._vocabulary.new_rare_tokens(context))

    def flush(self, context: Context, end: int) -> None:
        self._catch_up([(context, None)])

    def after_verify(self, outcomes: Sequence[Outcome]) -> None:
        overflowing = []
        for outcome in outcomes:
            context, hidden = outcome.context, outcome.hidden
            room = self._waiting[context._handle.slot, context.state.num_waiting :]
            if len(hidden) <= len(room):
                self._runner.memory.copy(hidden, room[: len(hidden)])
                context.state.num_waiting += len(hidden)
            else:
                overflowing.append((context, hidden))
        self._catch_up(overflowing)

    def propose(self, drafts: Sequence[Draft]) -> None:
        self._catch_up([(draft.context, None) for draft in drafts])
        for draft in drafts:
            for pool in self._windows:  # a block's convolutions see zeros before it
                self._clear(pool[draft.context._handle.slot], np.uint8)
        outputs = self._runner.step(Batch([self._masks(draft.context) for draft in drafts], graph=DRAFT))
        going_on, row = [(draft, output.hidden) for draft, output in zip(drafts, outputs, strict=True)], 0
        if self._block.carried:
            self._clear(self._carry, np.float32)
        while going_on := [(draft, rows) for draft, rows in going_on if draft.wants_more and row < len(rows)]:
            if row >= self._block.first_guess or self._block.carried:
                going_on = self._link(going_on, row)
            row += 1

    def _masks(self, context: Context) -> Chunk:
        """The block is cut short where the sequence's pages end."""
        handle, start = context._handle, len(context.tokens) - 1
        end = min(start + self._rows, len(handle.blocks) * BLOCK_TOKENS, self._runner.plan.capacity.max_context)
        tokens = [context.tokens[-1], *[self._block.mask_token] * (end - start - 1)]
        return Chunk(tokens, start, handle.slot, handle.blocks, start, end, bidirectional=[range(start, end)])

    def _link(self, blocks: Sequence[tuple[Draft, Buffer]], row: int) -> list[tuple[Draft, Buffer]]:
        """Guesses from this row of each block, and gives those that had a guess. An earlier row is only carried on."""
        chunks, inputs, memory, carried = [], [], self._runner.memory, self._block.carried
        for draft, rows in blocks:
            context, slot = draft.context, draft.context._handle.slot
            position = len(context.tokens) + len(draft.tokens) - 1
            chunks.append(Chunk((draft.tokens or context.tokens)[-1:], position, slot, (), position, position))
            if carried:
                memory.copy(rows[row], self._carry[slot, : self._width])
            inputs.append(self._carry[slot : slot + 1] if carried else rows[row : row + 1])
        guessing = blocks if row >= self._block.first_guess else ()
        wanted = [self._vocabulary.guess(draft, draft.context.state.rare_tokens) for draft, _ in guessing]
        outputs = self._runner.step(Batch(chunks, wanted, DRAFT_LINK, inputs, self._vocabulary.logits_graph))
        for (draft, _), output in zip(blocks, outputs, strict=True):
            if carried:
                memory.copy(output.hidden[0, -carried:], self._carry[draft.context._handle.slot, self._width :])
            for guess in output.picks:
                draft.add(guess.token, guess.confidence)
        return [block for block, output in zip(blocks, outputs, strict=True) if output.picks or not guessing]

    def _catch_up(self, sequences: Sequence[tuple[Context, Buffer | None]]) -> None:
        """Stores K and V for the waiting hidden states, and then for the given ones."""
        chunks, inputs = [], list[Buffer]()
        for context, newer in sequences:
            progress, handle = context.state, context._handle
            parts = [self._waiting[handle.slot, : progress.num_waiting], *([] if newer is None else [newer])]
            start, end = progress.num_stored, progress.num_stored + sum(map(len, parts))
            if end > start:
                chunks.append(Chunk(context.tokens[start:end], start, handle.slot, handle.blocks, start, end))
                inputs += parts
                progress.num_stored, progress.num_waiting = end, 0
        if chunks:
            self._runner.step(Batch(chunks, graph=DRAFT_KV, hidden=inputs))

    def _clear(self, buffer: Buffer, dtype: type[np.generic]) -> None:
        self._runner.memory.copy(np.zeros(buffer.shape, dtype), buffer)


def _block_rows(block: DraftBlock, capacity: Capacity) -> int:
    """A shallower draft takes a shorter block, as it does in the makers' own code."""
    return min(block.size, capacity.max_draft_tokens + block.first_guess)


def _plan_carry(target: RunnerPlan) -> PlanItem:
    """The input of a link that carries columns from one guess to the next."""
    block, slots = target.circuit.draft_block, target.capacity.max_seqs
    width = target.circuit.width + block.carried if block and block.carried else 0
    return PlanItem("draft_carry", 4 * slots * width, "what one guess hands to the next")
