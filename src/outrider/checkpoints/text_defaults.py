"""Defaults for a checkpoint's tokenizer, chat template and sampling, where its files have none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from outrider.checkpoints.vocabulary import Vocabulary


@dataclass(frozen=True)
class RerankPrompt:
    """How to ask a decoder whether a document answers a query: opening, query, between, a space, document, closing."""

    opening: str
    between: str
    closing: str
    yes: str = "yes"
    no: str = "no"


@dataclass(frozen=True, kw_only=True)
class TextDefaults:
    """The facts about a model's text that its publisher or transformers keeps in code. Its family supplies them."""

    tokenizer_class: str | None = None  # transformers' name, for a checkpoint that declares none
    forced_tokenizer_class: str | None = None  # whatever the checkpoint declares; TokenizersBackend is as stored
    read_tiktoken: Callable[[Path], Vocabulary] | None = None  # from the folder: the file has no splitting rule
    amend_vocabulary: Callable[[Vocabulary], Vocabulary] | None = None  # adds the rules that a GGUF file omits
    chat_template: Path | None = None  # a Jinja file, for a checkpoint that has none
    sampling: Mapping[str, float] = field(default_factory=dict)  # the publisher's, for a checkpoint that has none
    suppresses_tokens: bool = False  # never writes the suppress_tokens of generation_config.json
    sampling_advice: str | None = None  # a sentence on the model card's values, which is told and never applied
    rerank_prompt: RerankPrompt | None = None  # that the family's rerankers were trained on
