"""What each row asks of every engine."""

import random
from dataclasses import dataclass

KV_TYPE = "f16"
PREFILL_CHUNK_TOKENS = 512
_PLAIN_TOKENS = range(1000, 49000)  # ordinary text in every benchmark model


@dataclass(frozen=True)
class Work:
    """With no `decode_steps`, the prompt is timed. Otherwise only the steps are, and each feeds every sequence."""

    name: str
    prompt_tokens: int
    decode_steps: int
    num_seqs: int = 1

    @property
    def timed_tokens(self) -> int:
        return self.num_seqs * (self.decode_steps or self.prompt_tokens)

    @property
    def length_tokens(self) -> int:
        """What each sequence has been fed by the end."""
        return self.prompt_tokens + self.decode_steps

    def tokens(self) -> list[list[int]]:
        """[num_seqs, length_tokens]: a prompt, then a token per step for engines that do not sample."""
        rng = random.Random(0)
        return [rng.choices(_PLAIN_TOKENS, k=self.length_tokens) for _ in range(self.num_seqs)]


WORKS = {
    work.name: work
    for work in (
        Work("prefill", prompt_tokens=512, decode_steps=0),
        Work("decode", prompt_tokens=8, decode_steps=64),
        Work("long", prompt_tokens=4096, decode_steps=32),
        # The prompts fit one prefill chunk, so all eight start to decode in the same step.
        Work("batch", prompt_tokens=8, decode_steps=32, num_seqs=8),
    )
}
