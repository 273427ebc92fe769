"""What the model is asked, so that it writes training text."""

import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from outrider.backends import Floats
from outrider.prefixes import common_length
from outrider.results import Result
from outrider.text import Conversation, Prompt, PromptBuilder
from outrider.training.openers import OPENERS

_MOST_HELD_OUT = 64
_HOLD_OUT_EVERY = 8
_CHAT_TURN_TOKENS, _RAW_OPENING_TOKENS = 32, 16
_FIRST_TOKENS, _FIRST_TEMPERATURE = 64, 6.0
_OPENERS_SHARE = 0.8  # the other turns begin as the model likes, in any of its languages
_WHOLE_SENTENCES = re.compile(r".*[.?!](?=\s|$)", re.DOTALL)


def is_held_out(index: int) -> bool:
    """Whether the text of this number is held out. Those are spread out, so that a short run has both kinds."""
    return index % _HOLD_OUT_EVERY == 0 and index < _HOLD_OUT_EVERY * _MOST_HELD_OUT


class GivenPrompts:
    """The user's prompts, which training goes round with new seeds. Held-out ones are apart, unless there is one."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, origin: object) -> None:
        """`origin` is what they were made from, as JSON. Their tokens change daily if the template has a date."""
        distinct = list({tuple(prompt.token_ids): prompt for prompt in prompts}.values())
        random.Random(seed).shuffle(distinct)
        count = min(_MOST_HELD_OUT, max(1, len(distinct) // _HOLD_OUT_EVERY))
        self._held_out, self._training = distinct[:count], distinct[count:] or distinct
        self.longest = max(len(prompt.token_ids) for prompt in distinct)
        self.identity = xxh3_128_hexdigest(json.dumps(origin, sort_keys=True).encode())

    def take(self, index: int) -> tuple[Prompt, bool]:
        """Text `index`'s prompt, and whether it is held out."""
        turn = index // _HOLD_OUT_EVERY
        if is_held_out(index) and turn < len(self._held_out):
            return self._held_out[turn], True
        return self._training[(index - min(turn + 1, len(self._held_out))) % len(self._training)], False


class InventedPrompts:
    """Prompts that the model writes itself. A chat model goes on from an open user header; any other starts a text."""

    def __init__(self, prompts: PromptBuilder, template_kwargs: Mapping[str, Any] | None, seed: int) -> None:
        self._prompts, self._template_kwargs, self._seed = prompts, template_kwargs, seed
        self.identity = json.dumps(template_kwargs, sort_keys=True)
        self._header: list[int] = []
        self._first_tokens: dict[int, float] = {}
        if prompts.template and prompts.tokenizer:
            one, other = self._ask("A").token_ids, self._ask("z").token_ids
            self._header = one[: common_length(one, other)]
        self.max_tokens = _CHAT_TURN_TOKENS if self._header else _RAW_OPENING_TOKENS
        self.longest = len(self._header) + 8 * self.max_tokens  # text that was decoded may encode to more tokens

    def choose_first_tokens(self, logits_after: Callable[[list[int]], Floats]) -> None:
        """Picks varied first words for the user's turns. Left alone, a model begins most with the same few."""
        if self._header:
            logits = logits_after(self._header)
            likeliest = np.argsort(-logits, kind="stable")[:_FIRST_TOKENS].tolist()
            odds = np.exp(np.nan_to_num(logits - logits.max()) / _FIRST_TEMPERATURE)
            self._first_tokens = {token: float(odds[token]) for token in likeliest if self._text_of(token).isalpha()}

    def opening(self, index: int) -> list[int]:
        if self._header:
            return self._header + self._first_words(index)
        if self._prompts.tokenizer:
            return self._prompts.from_raw("\n")
        return [random.Random(f"{self._seed} {index}").randrange(self._prompts.vocab_size)]

    def complete(self, index: int, invention: Result) -> Prompt:
        if self._header and (turn := (self._text_of(*self._first_words(index)) + invention.text).strip()):
            whole = _WHOLE_SENTENCES.match(turn) if invention.finish_reason == "length" else None
            return self._ask(whole[0] if whole else turn)
        return Prompt(self.opening(index) + invention.token_ids)

    def _first_words(self, index: int) -> list[int]:
        assert self._prompts.tokenizer
        tokens, rng = list(self._first_tokens), random.Random(f"{self._seed} {index} first")
        if rng.random() < _OPENERS_SHARE:
            return self._prompts.tokenizer.encode(rng.choice(OPENERS), add_special_tokens=False)
        return rng.choices(tokens, list(self._first_tokens.values())) if tokens else []

    def _text_of(self, *tokens: int) -> str:
        assert self._prompts.tokenizer
        return self._prompts.tokenizer.decode(tokens)

    def _ask(self, turn: str) -> Prompt:
        messages = [{"role": "user", "content": turn}]
        return self._prompts.build(Conversation.checked(messages, template_kwargs=self._template_kwargs))
