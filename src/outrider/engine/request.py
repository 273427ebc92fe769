"""What the engine is asked for, and how it answers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from outrider.backends import Floats, Logprobs
from outrider.engine.images import PromptImages
from outrider.results import Stats
from outrider.sampling import SamplingParams
from outrider.speculation.constraint import Constraint


@dataclass(frozen=True)
class Outputs:
    """What a request wants back. By default, tokens."""

    logit_rows: int = 0  # the logits of this many of the prompt's last rows, in place of tokens
    hidden: bool = False  # the hidden state of each token that is computed, and not taken from the cache
    uses_cache: bool = True  # if not, it takes nothing from the prefix cache, and leaves nothing there
    tokens: bool = True  # without them it ends with its prompt, as with max_tokens 0


class HiddenRows(NamedTuple):
    """The hidden states of the tokens that one step fed and kept. After a preemption, positions may come again."""

    start: int
    tokens: Sequence[int]
    hidden: Floats


class Listener(Protocol):
    """Takes a request's outputs, on the engine's thread, so it must be quick.

    The last call is `finish` or `fail`, unless it is cancelled.
    """

    cancelled: bool  # any thread may set it; the request then ends before its next step

    def add(self, token: int, logprobs: Logprobs | None, *, is_end: bool, was_drafted: bool) -> bool:
        """Takes the next token. True ends the output there."""
        ...

    def add_prompt_logprobs(self, logprobs: list[Logprobs]) -> None:
        """Takes those of each prompt token but the first, once and before any token, if the params ask for them."""
        ...

    def add_logits(self, logits: Floats) -> None:
        """Takes [rows, vocab], once, if `Outputs` asks for them."""
        ...

    def add_hidden(self, rows: HiddenRows) -> None:
        """Takes a step's hidden states, if `Outputs` asks for them."""
        ...

    def flush(self) -> None:
        """The step's tokens have all been added."""
        ...

    def finish(self, reason: str, stats: Stats) -> None: ...

    def fail(self, error: BaseException) -> None: ...


@dataclass(frozen=True)
class Request:
    """One prompt to run, already checked: it fits the context and the vocabulary, and `params` is complete."""

    prompt: list[int]
    params: SamplingParams
    end_tokens: Collection[int]
    listener: Listener
    outputs: Outputs = Outputs()
    boundaries: tuple[int, ...] = ()  # offsets in the prompt at which later prompts are likely to branch off
    constraint: Constraint | None = None
    images: PromptImages | None = None

    @property
    def wants_tokens(self) -> bool:
        return self.outputs.tokens and self.params.max_tokens != 0
