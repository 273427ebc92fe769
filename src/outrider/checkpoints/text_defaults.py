"""Defaults for a checkpoint's tokenizer, chat template and sampling, where its files have none."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from outrider.checkpoints.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TextDefaults:
    """The facts about a model's text that its publisher or transformers keeps in code. Its family supplies them."""

    tokenizer_class: str | None = None  # transformers' name, for a checkpoint that declares none
    forced_tokenizer_class: str | None = None  # whatever the checkpoint declares
    read_tiktoken: Callable[[Path], Vocabulary] | None = None  # from the folder: the file has no splitting rule
    chat_template: Path | None = None  # a Jinja file, for a checkpoint that has none
    sampling_advice: str | None = None  # a sentence on the model card's values, which is told and never applied
