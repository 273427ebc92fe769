"""The description of a family, which its folder gives the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.checkpoints import GgufMapping, TextDefaults
from outrider.circuit import Circuit
from outrider.models.config import Config
from outrider.models.layers.tower import Tower


@dataclass(frozen=True)
class ModelType:
    """One value of `model_type` in config.json: the builder of its circuit, and its tokenizer's defaults."""

    build: Callable[[Config], Circuit]
    text_defaults: TextDefaults = field(default_factory=TextDefaults)
    amend_config: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict  # corrects what the publisher misstates


@dataclass(frozen=True)
class TowerType:
    """A kind of vision tower."""

    model_types: tuple[str, ...]  # of the text models that it serves
    build: Callable[[Config, Config, int], Tower]  # takes config.json, the image processor's settings and their width
    gguf_names: tuple[str, ...]  # its projector_type, and then the architectures of Ollama's files that hold it
    map_gguf: GgufMapping


@dataclass(frozen=True)
class Family:
    """A group of related architectures, keyed by the names that their files give them."""

    model_types: Mapping[str, ModelType]  # by model_type in config.json
    gguf_architectures: Mapping[str, GgufMapping]  # by general.architecture
    towers: tuple[TowerType, ...] = ()
