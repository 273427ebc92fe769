"""What goes into a step, and what comes out. No array here need be on the host, but those that say so."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.circuit import FORWARD, LOGITS

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class Buffer(Protocol):
    """A handle to an array in a backend's memory. Numbers and slices index views of it; only the backend reads it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> "Buffer": ...


class Sampler(Protocol):
    """A handle to one sequence's sampling rule and penalty counts, from `Model.new_sampler`."""


class Chunk(NamedTuple):
    """Consecutive rows of one sequence, in a step.

    The slot holds the recurrent state after `committed` tokens, and the verify pool logs the updates from there up to
    `start`. The step moves the slot on to `commit_to` and logs its own rows from that position on, so that they can
    still be dropped. With no speculation, `committed` is `start` and `commit_to` is the chunk's end.
    """

    tokens: Sequence[int]
    start: int  # the position of the first token
    slot: int
    blocks: Sequence[int]  # covers every position up to the chunk's end
    committed: int
    commit_to: int
    # For images. Their arrays are on the host.
    embeddings: Sequence[tuple[int, Floats]] = ()  # runs of rows that bring their own: the first, and [rows, width]
    positions: NDArray[np.int32] | None = None  # [rows, 3], for RoPE alone; by default, a row's position three times
    bidirectional: Sequence[range] = ()  # of positions, as `ops.Attend` says. Each ends within the chunk

    def key_ends(self) -> list[int]:
        """For each row, one past the last key that it sees where attention is bidirectional."""
        own = range(self.start, self.start + len(self.tokens))
        return [max([at + 1, *(rows.stop for rows in self.bidirectional if at in rows)]) for at in own]


class Sample(NamedTuple):
    """Asks for the token after each of a chunk's last `1 + len(drafts)` rows, up to the first that is not its draft.

    The tokens count toward the sampler's penalties. The picks end early at a row from which no token can be picked.
    """

    sampler: Sampler
    drafts: Sequence[int] = ()  # the chunk's last tokens
    # Each row's bit for each token that is allowed, the lowest first; None allows all. A mask is costly, so a row's is
    # drawn only once the drafts before it are accepted. Where the masks end, so do the picks.
    masks: Iterator[bytes | None] | None = None
    logprobs: int | None = None  # if given, also the token's logprob, and those of this many likeliest tokens
    # If given, it gets each row's best few tokens with their scores, packed as a `DraftMemory` reads them. With no
    # masks, so do the rows after a rejected draft. A backend that samples on its device may leave it empty.
    rivals: list[bytes] | None = None


class ExtraTokens(NamedTuple):
    """Tokens that a guess scores beyond its logits."""

    ids: NDArray[np.int32]  # on the host
    rows: Buffer  # [ids, width] in bf16: their rows of the LM head
    gain: float = 1.0  # as the circuit's `logit_gain` and `logit_cap`
    cap: float | None = None


class Shortlist(NamedTuple):
    """Limits a guess to the best few tokens, and then corrects their scores.

    The logits are the scores, and then as many corrections.
    """

    size: int
    width: int  # the columns of an extra token's row that give its score. The others give its correction


class Guess(NamedTuple):
    """Asks for a drafter's token after a chunk's last row, by the target's rule and noise. It changes no penalty."""

    sampler: Sampler
    earlier: Sequence[int]  # this step's guesses so far, which the penalties count
    ids: NDArray[np.int32] | None = None  # the tokens that the logits stand for, ascending; None is the lowest ids
    extra: ExtraTokens | None = None
    shortlist: Shortlist | None = None
    ahead: int = 0  # how much further on the token lies, which decides its noise


class Logits(NamedTuple):
    """Asks for the logits of a chunk's last `len(out)` rows."""

    out: Floats  # on the host


class Score(NamedTuple):
    """Asks for the logprobs of given tokens, as a `Sample` that picked them would report. It changes no penalty.

    Each token follows one of the chunk's last rows, or with `then`, one of those just before the rows that that takes.
    """

    sampler: Sampler
    tokens: Sequence[int]
    top: int  # how many of each row's likeliest tokens to list
    then: Sample | None = None


Wanted = Sample | Guess | Logits | Score | None


class Batch(NamedTuple):
    """One step's work: any mix of prompt chunks, decode rows and draft rows."""

    chunks: Sequence[Chunk]
    wanted: Sequence[Wanted] = ()  # by chunk; by default only hidden states
    graph: str = FORWARD
    hidden: Sequence[Buffer] = ()  # if the graph reads hidden states: a row for each of the chunks' rows, in order
    logits_graph: str = LOGITS
    # If not, a backend may skip the hidden states that nothing is wanted of, but for each chunk's last.
    needs_all_hidden: bool = True


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Pick(NamedTuple):
    """A token that a step chose."""

    token: int
    logprobs: Logprobs | None = None  # for a `Sample` that asks
    confidence: float | None = None  # for a `Guess`: its probability


class ChunkOutput(NamedTuple):
    """What a step made of one chunk."""

    hidden: Buffer  # [rows, width], good until that graph runs again
    picks: Sequence[Pick]
    is_finite: bool  # the hidden state of its last row, or with a `Sample`, of the last that was picked from
    scores: Sequence[Logprobs] = ()  # for a `Score`


StepOutput = list[ChunkOutput]


class DraftBuffers(Protocol):
    """What a chain of drafts is bound to. `DraftFixed` says what each is."""

    @property
    def k_pool(self) -> Buffer: ...

    @property
    def v_pool(self) -> Buffer: ...

    @property
    def block_size(self) -> int: ...

    @property
    def cache_stride(self) -> int: ...

    @property
    def vocab(self) -> int: ...

    def meta_rows(self, count: int) -> Sequence[Chunk]: ...


# Takes each sequence's first guess and hidden state, and a count of links. A link is a draft step on the last one's
# guess and output; the first has the chunks of `meta_rows`. The picks are those of all links, until one has none.
Chain = Callable[[Sequence[Guess], Sequence[Buffer], int], StepOutput]
