"""From what a user gives to checked token ids."""

import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from outrider.checkpoints import Checkpoint
from outrider.checks import shown
from outrider.errors import RequestError
from outrider.text import ChatTemplate, Tokenizer
from outrider.text.boundaries import find_boundaries


class ChatPrompt(list[int]):
    """Token ids, with the offsets at which a later prompt is likely to branch off."""

    boundaries: tuple[int, ...] = ()


class Prompts:
    """A checkpoint with no tokenizer runs on token ids."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self.tokenizer = Tokenizer.load(checkpoint) if Tokenizer.exists(checkpoint) else None
        self.template = ChatTemplate.load(checkpoint)
        self.vocab_size = vocab_size
        self._model = checkpoint.name

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{self._model} has no tokenizer.json, so it works on token ids alone.")
        return self.tokenizer

    def from_raw(self, prompt: object) -> list[int]:
        """A text or token ids."""
        if isinstance(prompt, str):  # an empty text would still get a BOS
            prompt = self.need_tokenizer().encode(prompt) if prompt else []
        token_ids = self.check_ids(prompt, "A prompt must be a text or a list of token ids")
        if not token_ids:
            raise RequestError("The prompt is empty.")
        return token_ids

    def from_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        tokenizer = self.need_tokenizer()
        if self.template is None:
            raise RequestError(f"{self._model} has no chat template. Give it a raw prompt (--raw, or generate).")
        text = self.template.render(messages, tools=tools, template_kwargs=template_kwargs)
        prompt = ChatPrompt(self.from_raw(tokenizer.encode(text, add_special_tokens=False)))
        render = partial(
            self.template.render, tools=tools, template_kwargs=template_kwargs, add_generation_prompt=False
        )
        prompt.boundaries = find_boundaries(render, tokenizer, messages, text, prompt)
        return prompt

    def check_ids(self, token_ids: object, expected: str) -> list[int]:
        if isinstance(token_ids, np.ndarray):
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, list | tuple | range):
            raise RequestError(f"{expected}, not {type(token_ids).__name__}.")
        for index, token in enumerate(token_ids):
            if not is_token_id(token):
                raise RequestError(f"{expected}, but item {index} is {shown(token)}.")
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{expected}, but {shown(int(token))}, at index {index}, is out of range: "
                    f"this model's ids are 0 to {self.vocab_size - 1}."
                )
        return [int(token) for token in token_ids]


def is_token_id(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
