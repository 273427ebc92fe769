"""Turns what a user gives into a checked `Prompt`."""

import numbers
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from outrider.checkpoints import Checkpoint
from outrider.checks import shown
from outrider.errors import RequestError
from outrider.sampling import SamplingParams
from outrider.text.chat import ChatRenderer
from outrider.text.chat_template import ChatTemplate
from outrider.text.control_tokens import ControlTokens
from outrider.text.conversation import Conversation
from outrider.text.end_tokens import end_token_ids
from outrider.text.grammar import Grammars
from outrider.text.images import ImageSyntax, count_images
from outrider.text.infill import FimFormat, Infill
from outrider.text.prompt import Prompt
from outrider.text.tokenizer import Tokenizer

PromptSource = Conversation | Infill | str | Sequence[int]


class PromptBuilder:
    """One model's tokenizer, chat template and grammars. It needs no weights, and any thread may use it.

    A model with no tokenizer runs on token ids. `images` is how the model writes an image, or why it sees none.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        template_source: str | None = None,
        images: ImageSyntax | str | None = None,
    ) -> None:
        self.images = images
        self.tokenizer = tokenizer
        self.template = ChatTemplate.load(checkpoint, template_source)
        self.controls = ControlTokens(self.tokenizer) if self.tokenizer else None
        self._chat = ChatRenderer(self.template, self.controls) if self.template and self.controls else None
        self.end_tokens = end_token_ids(checkpoint, self.tokenizer, self.template)
        self.grammars = Grammars(self.controls, vocab_size, self.end_tokens) if self.controls else None
        self.vocab_size = vocab_size
        self._model, self._checkpoint = checkpoint.name, checkpoint

    @cached_property
    def fim(self) -> FimFormat | None:
        """None if the model cannot fill a gap in code."""
        if self.tokenizer is None:
            return None
        settings = self._checkpoint.read_json("tokenizer_config.json") or {}
        return FimFormat.find(self.tokenizer, settings, self.vocab_size)

    @property
    def sees_images(self) -> bool:
        return not isinstance(self.images, str | None)

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{self._model} has no tokenizer.json, so it works on token ids alone.")
        return self.tokenizer

    def build(self, source: PromptSource | Prompt, most_tokens: int | None = None) -> Prompt:
        """The prompt for a conversation, a gap in code, a text or token ids. One that is already built stays as it is.

        It raises `TooManyTokens` if it gives up on a huge text, past `most_tokens`.
        """
        if isinstance(source, Prompt):
            return source
        if isinstance(source, Infill):
            prompt = self._need_fim().prompt(source, most_tokens)
        elif isinstance(source, Conversation):
            prompt = self._chat_prompt(source, most_tokens)
        else:
            return Prompt(self.from_raw(source, most_tokens))
        self.from_raw(prompt.token_ids)  # a tokenizer may have ids that the model lacks
        return prompt

    def _need_fim(self) -> FimFormat:
        if self.fim is None:
            raise RequestError(
                f"{self._model} cannot fill in code before a suffix: its tokenizer has no fill-in-the-middle "
                "tokens. Use a model that was trained with them, such as Qwen2.5-Coder."
            )
        return self.fim

    def _chat_prompt(self, source: Conversation, most_tokens: int | None) -> Prompt:
        self.need_tokenizer()
        if self._chat is None:
            raise RequestError(f"{self._model} has no chat template. Give it a raw prompt (--raw, or generate).")
        conversation = Conversation.checked(**vars(source))
        syntax = self._need_images() if count_images(conversation.messages) else None
        return self._chat.prompt(conversation, most_tokens, syntax)

    def _need_images(self) -> ImageSyntax:
        if isinstance(self.images, str | None):
            raise RequestError(f"{self._model} cannot see images: {self.images or 'it has no vision tower'}.")
        return self.images

    def from_raw(self, prompt: object, most_tokens: int | None = None) -> list[int]:
        """The checked token ids of a raw prompt, which is a text or token ids."""
        if isinstance(prompt, str):  # an empty text would still get a BOS
            prompt = self.need_tokenizer().encode(prompt, most_tokens=most_tokens) if prompt else []
        token_ids = self.check_ids(prompt, "A prompt must be a text or a list of token ids")
        if not token_ids:
            raise RequestError("The prompt is empty.")
        return token_ids

    def check_params(self, params: SamplingParams) -> None:
        self.check_ids(list(params.logit_bias or ()), "logit_bias must name token ids")
        if params.stop or params.json_schema is not None or params.regex is not None:
            self.need_tokenizer()

    def check_early(self, params: SamplingParams) -> None:
        """`check_params`, and a trial of the grammar, for a caller that has yet to load the weights."""
        self.check_params(params)
        if self.grammars:
            self.grammars.compile(params)

    def check_ids(self, token_ids: object, expected: str) -> list[int]:
        return check_ids(token_ids, self.vocab_size, expected)


def check_ids(token_ids: object, vocab_size: int, expected: str) -> list[int]:
    if isinstance(token_ids, np.ndarray):
        token_ids = token_ids.tolist()
    if not isinstance(token_ids, list | tuple | range):
        raise RequestError(f"{expected}, not {type(token_ids).__name__}.")
    for index, token in enumerate(token_ids):
        if not is_token_id(token):
            raise RequestError(f"{expected}, but item {index} is {shown(token)}.")
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{expected}, but {shown(int(token))}, at index {index}, is out of range: "
                f"this model's ids are 0 to {vocab_size - 1}."
            )
    return [int(token) for token in token_ids]


def is_token_id(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
