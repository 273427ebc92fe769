"""What the terminal, HTTP and Python ask of a service."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.engine import Outputs
from outrider.sampling import SamplingParams
from outrider.text import Prompt, PromptSource


@dataclass(frozen=True)
class GenerationRequest:
    """A request for `n` outputs from each prompt. Its choices are numbered by prompt, and then from 0 to n - 1.

    It is plain data, which can be pickled for a replica, unless it holds a `Prompt` that was built beforehand.
    """

    prompts: Sequence[PromptSource | Prompt]
    params: SamplingParams
    streams: bool = False  # otherwise each choice has one delta, with everything in it
    n: int = 1  # a prompt's choice i is sampled with the seed + i
    wants_tokens: bool = False  # fills in `Delta.tokens`
    outputs: Outputs = Outputs()  # hidden states or logits, which stay on the `Generation`
    wants_echo: bool = False  # fills in `Delta.echo`

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n
