"""A circuit: pure values, computed by ops, behind a few graphs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from math import prod

from outrider.circuit import ops
from outrider.circuit.states import State
from outrider.circuit.stored import StoredAs
from outrider.circuit.weights import Weight

# The graphs that the engine knows by name.
FORWARD = "forward"  # tokens -> hidden states, after the final norm
LOGITS = "logits"  # hidden states -> logits
DRAFT = "draft"  # a head that drafts. An MTP head's is: tokens and the hidden states before them -> hidden states


@dataclass(frozen=True, eq=False)
class Value:
    """[rows, width]. The rows are those of a step."""

    op: ops.Op
    inputs: tuple["Value", ...] = field(repr=False)
    width: int


@dataclass(frozen=True)
class Graph:
    """The values that lead to one output, each after its inputs. The output is the last."""

    values: tuple[Value, ...]
    layer_inputs: tuple[Value, ...] = field(default=(), repr=False, compare=False)  # if it has one residual stream

    @classmethod
    def leading_to(cls, output: Value, values: Sequence[Value], also: Iterable[Value] = ()) -> "Graph":
        """`also` are earlier values that it computes for what they store."""
        needed = {output, *also}
        for value in reversed(values):
            if value in needed:
                needed.update(value.inputs)
        return cls(tuple(value for value in values if value in needed))

    @property
    def output(self) -> Value:
        return self.values[-1]

    @property
    def hidden_states(self) -> tuple[Value, ...]:
        """As transformers numbers them: what enters each layer, and then the output. Empty if no layer is marked."""
        return (*self.layer_inputs, self.output) if self.layer_inputs else ()

    def with_hidden_states(self, numbers: Sequence[int]) -> "Graph":
        """A graph with the same bits, whose output has the columns of these `hidden_states` after its own."""
        parts = (self.output, *(self.hidden_states[number] for number in numbers))
        return Graph((*self.values, Value(ops.Concat(), parts, sum(part.width for part in parts))))

    @cached_property
    def weights(self) -> dict[Weight, bool]:
        """Those that its ops name, in order of first use, each with whether it is a matrix."""
        return {weight: isinstance(op, ops.MatrixOp) for op, weight in self._settings() if isinstance(weight, Weight)}

    @cached_property
    def states(self) -> tuple[State, ...]:
        """Those that its ops name, in order of first use."""
        return tuple(dict.fromkeys(state for _, state in self._settings() if isinstance(state, State)))

    @cached_property
    def first_embedding(self) -> Value | None:
        """What a row's own embedding replaces."""
        return next((value for value in self.values if isinstance(value.op, ops.Embed)), None)

    @cached_property
    def tail(self) -> frozenset[Value]:
        """The values after the last that writes state. No other row depends on a row of theirs."""
        return frozenset(takewhile(lambda value: not isinstance(value.op, ops.StateWriter), reversed(self.values)))

    def _settings(self) -> Iterator[tuple[ops.Op, object]]:
        return ((value.op, setting) for value in self.values for setting in vars(value.op).values())


@dataclass(frozen=True)
class DraftScores:
    """How the first columns of a head's output become logits: cap(gain * lm_head(hidden)) + correction(the rest)."""

    lm_head: Weight  # with fewer rows than the target has tokens, they are those of `Circuit.draft_vocabulary`
    gain: float = 1.0
    cap: float | None = None
    correction: Weight | None = None
    shortlist: int | None = None  # a guess is one of this many tokens, the best before the correction

    @property
    def weights(self) -> list[Weight]:
        return [self.lm_head, self.correction] if self.correction else [self.lm_head]

    @property
    def width(self) -> int:
        """The columns that it reads."""
        return sum(weight.in_features for weight in self.weights)


@dataclass(frozen=True)
class DraftBlock:
    """A head that guesses a block of tokens in one pass. Its `draft` graph takes the newest token, and then masks."""

    size: int  # rows
    mask_token: int
    first_guess: int  # the row that guesses the token after the newest: 0, or 1 if a row guesses its own token
    layers: tuple[int, ...]  # the target's hidden states that it reads
    context: Graph  # the output of `wide_forward` -> the K and V that a block attends to
    # The token before a guess, and [its row of the block | carried] -> [what `DraftScores` reads | carried].
    link: Graph
    carried: int = 0  # the columns that one guess hands to the next, zeros at first


@dataclass(frozen=True)
class Circuit:
    """A model as graphs, which share its weights."""

    family: str
    max_context: int
    forward: Graph = field(repr=False)
    logits: Graph = field(repr=False)
    draft: Graph | None = field(default=None, repr=False)
    # A tensor that is not stored under a name that starts with the first prefix is sought under the second.
    aliases: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    stored: Mapping[Weight, StoredAs] = field(default_factory=dict, repr=False, compare=False)  # in a quantised file
    draft_vocabulary: tuple[int, ...] = field(default=(), repr=False)  # what a trained head scores, the commonest first
    long_context: "Circuit | None" = field(default=None, repr=False)  # the same weights, as they run in a longer one
    # For a head that reads and gives more than the final hidden state: `forward`, with those columns after its own.
    wide_forward: Graph | None = field(default=None, repr=False)
    adapter: bytes = field(default=b"", repr=False)  # the digest of a LoRA adapter that is merged into its weights
    draft_scores: DraftScores | None = field(default=None, repr=False)  # by default, as `logits` has them
    draft_block: DraftBlock | None = field(default=None, repr=False)
    draft_source: str = field(default="", repr=False)  # of a head that is published apart, for people to read

    @property
    def longest_context(self) -> int:
        """The most tokens that `for_context` can serve."""
        return (self.long_context or self).max_context

    def for_context(self, tokens: int | None) -> "Circuit":
        """The circuit to run when a context of this length is asked for."""
        if self.long_context and tokens and tokens > self.max_context:
            return replace(self.long_context, stored=self.stored)
        return self

    def without_head(self) -> "Circuit":
        bare = replace(self, draft=None, wide_forward=None, draft_scores=None, draft_block=None)
        return replace(bare, draft_vocabulary=(), draft_source="")

    @property
    def graphs(self) -> dict[str, Graph]:
        """Those that it has, by name."""
        return {FORWARD: self.forward, LOGITS: self.logits} | ({DRAFT: self.draft} if self.draft else {})

    @property
    def width(self) -> int:
        return self.forward.output.width

    @property
    def draft_width(self) -> int:
        """Of the hidden states that its head reads."""
        return self.wide_forward.output.width if self.draft and self.wide_forward else self.width

    @property
    def draft_states(self) -> tuple[State, ...]:
        """Those of its head's own. A head may also read the target's."""
        return tuple(state for state in self.draft.states if state not in self.forward.states) if self.draft else ()

    @property
    def draft_weights(self) -> dict[Weight, bool]:
        """Those that only its head uses, as `Graph.weights` has them."""
        block, scores = self.draft_block, self.draft_scores
        weights = dict(self.draft.weights) if self.draft else {}
        weights |= block.context.weights | block.link.weights if block else {}
        weights |= dict.fromkeys(scores.weights if scores else (), True)
        shared = self.forward.weights | self.logits.weights
        return {weight: is_matrix for weight, is_matrix in weights.items() if weight not in shared}

    @property
    def vocab_size(self) -> int:
        return self.logits.output.width

    @property
    def embedding(self) -> Weight:
        return next(value.op.table for value in self.forward.values if isinstance(value.op, ops.Embed))

    @property
    def lm_head(self) -> Weight:
        [weight] = self.logits.weights
        return weight

    @property
    def logit_gain(self) -> float:
        """What the LM head's products are multiplied by."""
        return prod(value.op.gain for value in self.logits.values if isinstance(value.op, ops.Affine))

    @property
    def logit_cap(self) -> float | None:
        """The soft cap that follows the gain, if there is one."""
        return next((value.op.cap for value in self.logits.values if isinstance(value.op, ops.SoftCap)), None)

    @property
    def draft_scoring(self) -> DraftScores:
        return self.draft_scores or DraftScores(self.lm_head, self.logit_gain, self.logit_cap)

    @property
    def num_parameters(self) -> int:
        """Without the draft head's. A tied tensor counts once."""
        return _count_stored([*self.forward.weights, *self.logits.weights])

    @property
    def num_draft_parameters(self) -> int:
        return _count_stored(self.draft_weights)


def _count_stored(weights: Iterable[Weight]) -> int:
    return sum({weight.name: weight.size if weight.is_split else prod(weight.shape) for weight in weights}.values())
