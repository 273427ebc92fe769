"""What each row asks of every engine."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from outrider.loading import ModelFiles
from outrider.text import Conversation

KV_TYPE = "f16"
PREFILL_CHUNK_TOKENS = 512
_PLAIN_TOKENS = range(1000, 16000)  # ordinary text in every benchmark model


@dataclass(frozen=True)
class Steps:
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

    @property
    def keeps_prompt(self) -> bool:
        """Whether the prompt takes so long that it is computed once, and later runs start from its state."""
        return bool(self.decode_steps) and self.prompt_tokens > PREFILL_CHUNK_TOKENS

    def tokens(self) -> list[list[int]]:
        """[num_seqs, length_tokens]: a prompt, then a token per step for engines that do not sample."""
        rng = random.Random(0)
        return [rng.choices(_PLAIN_TOKENS, k=self.length_tokens) for _ in range(self.num_seqs)]

    def prompts(self) -> list[list[int]]:
        return [tokens[: self.prompt_tokens] for tokens in self.tokens()]


@dataclass(frozen=True)
class Edits:
    """Greedy answers that mostly copy their prompts, one at a time. Only the decoding is timed."""

    name: str = "edit"
    length_tokens: int = 512

    def requests(self, checkpoint: Path) -> list[tuple[list[int], int]]:
        """Each prompt, and the most tokens of its answer."""
        prompts = ModelFiles(checkpoint).prompts
        lines = (Path(__file__).parent / "prompts/edit.jsonl").read_text().splitlines()
        requests = map(json.loads, lines)
        return [(prompts.build(Conversation(each["messages"])).token_ids, each["max_tokens"]) for each in requests]


@dataclass(frozen=True)
class Agent:
    """A session through HTTP, all of it timed. Each prompt extends the last one, but not by that one's answer.

    So all engines get the same tokens, and must go back to a prompt's end, as when a template rewrites a turn.
    """

    name: str = "agent"
    system_tokens: int = 1500
    turns: int = 10
    added_tokens: int = 200
    answer_tokens: int = 48

    @property
    def length_tokens(self) -> int:
        return self.system_tokens + self.turns * self.added_tokens + self.answer_tokens

    def prompts(self, session: int) -> list[list[int]]:
        """No two sessions share a prefix."""
        rng = random.Random(session)
        tokens = [_PLAIN_TOKENS[session], *rng.choices(_PLAIN_TOKENS, k=self.length_tokens)]
        return [tokens[: self.system_tokens + turn * self.added_tokens] for turn in range(1, self.turns + 1)]


Work = Steps | Edits | Agent

PREFILL = Steps("prefill", prompt_tokens=512, decode_steps=0)
DECODE = Steps("decode", prompt_tokens=8, decode_steps=64)
LONG = Steps("long", prompt_tokens=4096, decode_steps=32)
# The prompts fit one prefill chunk, so all eight start to decode in the same step.
BATCH = Steps("batch", prompt_tokens=8, decode_steps=32, num_seqs=8)
BUSY = Steps("busy", prompt_tokens=8, decode_steps=32)  # beside a process that spins; some engines then crawl
EDIT = Edits()
AGENT = Agent()
# It fills two whole chunks and all of the context, as a page that is never touched is not resident.
MEMORY = Steps("memory", prompt_tokens=128, decode_steps=4, num_seqs=8)
CONTEXTS = [Steps("context", prompt_tokens=length, decode_steps=64) for length in (1600, 16000)]
