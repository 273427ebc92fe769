"""How a family describes itself to the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outrider.checkpoints import GgufMapping, TextDefaults
from outrider.circuit import Circuit
from outrider.models.config import Config


@dataclass(frozen=True)
class ModelType:
    """What one value of `model_type` in config.json stands for."""

    build: Callable[[Config], Circuit]
    text_defaults: TextDefaults = field(default_factory=TextDefaults)


@dataclass(frozen=True)
class Family:
    """Related models, by the names that their files give them."""

    model_types: Mapping[str, ModelType]  # by model_type in config.json
    gguf_architectures: Mapping[str, GgufMapping]  # by general.architecture
