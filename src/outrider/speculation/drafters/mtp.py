"""Drafts with an MTP head: a checkpoint's own, one in a file of its own, or a trained one.

The head's row at position p reads the token at p and the target's hidden state at p - 1, and guesses the token at
p + 1. It is filed under p, so it depends on the same tokens as the target's own row there. Position 0 has no row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from outrider.backends import Batch, Buffer, Chunk, Guess, Pick, StepOutput
from outrider.circuit import DRAFT, Circuit, Graph
from outrider.errors import OptionError
from outrider.runner import Capacity, ModelState
from outrider.speculation.drafter import Drafter, DrafterOptions, Outcome, Parts
from outrider.speculation.drafters.draft_fixed import DraftFixed
from outrider.speculation.drafters.draft_vocabulary import DraftVocabulary
from outrider.speculation.drafters.head_spec import HEAD_MODE, HeadSpec
from outrider.speculation.drafters.head_state import HeadState
from outrider.speculation.drafters.mtp_graphs import DRAFT_KV, head_graphs
from outrider.speculation.drafters.rare_tokens import RareTokens
from outrider.speculation.proposer import Context, Draft

_FEWEST_LINKS = 2  # of a chain whose length nothing foretells


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    """Chosen when the circuit's head scores as the target does."""

    mode = HEAD_MODE
    label = "mtp"

    @classmethod
    def check(cls, options: DrafterOptions) -> None:
        if options.draft_head and options.draft_model:
            raise OptionError("Both draft_head and draft_model are given. Choose one.")
        if options.draft_head and options.speculate not in ("auto", "off", cls.mode):
            raise OptionError("A draft_head is given, so speculate must be auto or mtp.")

    @staticmethod
    def serves(circuit: Circuit) -> bool:
        return not circuit.draft_scores

    def target_graphs(self, circuit: Circuit, capacity: Capacity) -> Mapping[str, tuple[Graph, int]]:
        waiting_rows = capacity.max_seqs * (capacity.max_draft_tokens + 2)
        return head_graphs(circuit, self.vocab, capacity.max_seqs, capacity.step_rows + waiting_rows)

    def build(self, parts: Parts) -> Drafter:
        return MtpDrafter(parts)


@dataclass
class MtpProposerState:
    """One sequence's place in the head's cache."""

    block_table: Sequence[int] = field(default_factory=list)  # the target's own; the head's pool has the same numbers
    seq_len: int = 0  # the head's rows, which are at positions 1 to seq_len
    last_drafts: list[int] = field(default_factory=list)
    last_num_drafted: int = 0  # until `after_verify` has dropped the rows that were built from these guesses
    pending_catchup: int = 0  # the target's hidden states, from position seq_len on, that wait in `DraftFixed.hidden`
    _rare_tokens: RareTokens | None = None

    @property
    def last_pair_key(self) -> int | None:
        """The position of the hidden state that the last row read."""
        return self.seq_len - 1 if self.seq_len else None


class MtpDrafter(Drafter):
    """Runs the head. The target's hidden states wait in `fixed.hidden` until a draft or the cache needs them."""

    needs_last_hidden = True

    def __init__(self, parts: Parts) -> None:
        self._runner = runner = parts.target
        self.fixed = DraftFixed.allocate(runner)
        self._vocabulary = DraftVocabulary(parts, self.fixed.embed)
        self._logits_graph = self._vocabulary.logits_graph
        self._chain = runner.model.bind_chain(self.fixed, self._logits_graph)
        self._has_snapshots = any(not state.is_paged for state in runner.plan.circuit.forward.states)

    def cached_states(self, target: ModelState) -> list[ModelState]:
        return [HeadState(self._runner, target)]

    def new_state(self, context: Context) -> MtpProposerState:
        rare_tokens = self._vocabulary.new_rare_tokens(context)
        # A snapshot puts the last hidden state back. Without snapshots, the next row came with the blocks.
        waiting = int(context._handle.num_cached > 0 and self._has_snapshots)
        seq_len = context._handle.num_cached - waiting
        return MtpProposerState(context._handle.blocks, seq_len, pending_catchup=waiting, _rare_tokens=rare_tokens)

    def flush(self, context: Context, end: int) -> None:
        self._catch_up([(context, None)])

    def propose(self, drafts: Sequence[Draft]) -> None:
        self._catch_up([(draft.context, None) for draft in drafts])
        hidden = [self.fixed.hidden[draft.context._handle.slot, :1] for draft in drafts]
        links = max(len(draft.context.state.last_drafts) or _FEWEST_LINKS for draft in drafts)
        for draft in drafts:
            draft.context.state.pending_catchup, draft.context.state.last_drafts = 0, []
        while drafts:
            for row, draft in enumerate(drafts):
                self.fixed.meta[row] = _next_rows(draft.context, (draft.tokens or draft.context.tokens)[-1:])
                draft.context.state.last_num_drafted += 1
            links = min(links, *map(self._room, drafts)) if self._chain else 1
            outputs = self._run([self._guess(draft) for draft in drafts], hidden, links)
            going_on, hidden = [], []
            for draft, output in zip(drafts, outputs, strict=True):
                _take(draft, output.picks)
                if draft.wants_more and len(output.picks) == links:
                    going_on.append(draft)
                    hidden.append(output.hidden)
            drafts, links = going_on, _FEWEST_LINKS

    def after_verify(self, outcomes: Sequence[Outcome]) -> None:
        overflowing = []
        for context, _, hidden, _, _ in outcomes:
            state: MtpProposerState = context.state
            # Only the first row read a true hidden state. Accepted or not, the others are computed again.
            state.seq_len -= max(state.last_num_drafted - 1, 0)
            state.last_num_drafted = 0
            room = self.fixed.hidden[context._handle.slot, state.pending_catchup :]
            if len(hidden) <= len(room):
                self._runner.memory.copy(hidden, room[: len(hidden)])
                state.pending_catchup += len(hidden)
            else:
                overflowing.append((context, hidden))
        self._catch_up(overflowing)

    def _catch_up(self, sequences: Sequence[tuple[Context, Buffer | None]]) -> None:
        """Stores K and V for the waiting hidden states and the given ones, but for the last, which stays waiting."""
        chunks, inputs, moves = [], [], []
        for context, newer in sequences:
            state: MtpProposerState = context.state
            waiting = self.fixed.hidden[context._handle.slot]
            *earlier, latest = waiting[: state.pending_catchup], *([] if newer is None else [newer])
            count = sum(map(len, earlier)) + len(latest)
            if count > 1:
                chunks.append(_next_rows(context, context.tokens[state.seq_len + 1 : state.seq_len + count]))
                inputs += [*earlier, latest[:-1]]
                moves.append((latest[-1], waiting[0]))
                state.pending_catchup = 1
        if chunks:
            self._runner.step(Batch(chunks, graph=DRAFT_KV, hidden=inputs))
        for source, target in moves:
            self._runner.memory.copy(source, target)

    def _run(self, guesses: Sequence[Guess], hidden: Sequence[Buffer], links: int) -> StepOutput:
        if self._chain:
            return self._chain(guesses, hidden, links)
        return self._runner.step(Batch(self.fixed.meta_rows(len(guesses)), guesses, DRAFT, hidden, self._logits_graph))

    def _room(self, draft: Draft) -> int:
        """The most links for its next chain, whose first row is already counted."""
        state, capacity = draft.context.state, self._runner.plan.capacity
        end = min(len(state.block_table) * self.fixed.block_size, capacity.max_context)
        return int(min(end - state.seq_len, capacity.max_draft_tokens - len(draft.tokens)))

    def _guess(self, draft: Draft) -> Guess:
        return self._vocabulary.guess(draft, draft.context.state._rare_tokens)


def _take(draft: Draft, guesses: Sequence[Pick]) -> None:
    """A chain may be longer than the draft wants. Its further rows are not counted, and so get written over."""
    state: MtpProposerState = draft.context.state
    for link, guess in enumerate(guesses):
        if draft.wants_more:
            draft.add(guess.token, guess.confidence)
            state.last_drafts.append(guess.token)
            state.seq_len += link > 0
            state.last_num_drafted += link > 0


def _next_rows(context: Context, tokens: Sequence[int]) -> Chunk:
    """Also counts them in `seq_len`."""
    start = context.state.seq_len + 1
    context.state.seq_len += len(tokens)
    return Chunk(tokens, start, context._handle.slot, context.state.block_table, start, start)
