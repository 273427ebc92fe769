"""What the engine is asked for, and how it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from outrider.backends import Floats
from outrider.results import Stats
from outrider.sampling import SamplingParams
from outrider.speculation.constraint import Constraint


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Listener(Protocol):
    """Called on the engine's thread, so it must be quick. The last call is `finish` or `fail`, unless cancelled."""

    cancelled: bool  # any thread may set it; the request then ends before its next step

    def add(self, token: int, logprobs: Logprobs | None, *, is_end: bool, was_drafted: bool) -> bool:
        """Takes the next token. True ends the output there."""
        ...

    def flush(self) -> None:
        """The step's tokens have all been added."""
        ...

    def finish(self, reason: str, stats: Stats) -> None: ...

    def fail(self, error: BaseException) -> None: ...


@dataclass(frozen=True)
class Request:
    """It has been checked: the prompt fits the context and the vocabulary, and `params` is complete."""

    prompt: list[int]
    params: SamplingParams
    end_tokens: Collection[int]
    listener: Listener
    # If given, [rows, vocab] to fill with the logits of the prompt's last rows, in place of generating.
    prompt_logits: Floats | None = None
    boundaries: tuple[int, ...] = ()  # offsets in the prompt at which later prompts are likely to branch off
    constraint: Constraint | None = None
    # Gets each step's first position, the tokens that it fed and kept, and their hidden states, good during the call.
    on_hidden: Callable[[int, Sequence[int], Floats], None] | None = None
