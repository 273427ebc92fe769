"""The model families, and the registry that finds a checkpoint's.

Each folder here but `drafters/`, `layers/` and `pooling/` is a family, and describes itself in its `FAMILY`.
"""

import os
import pkgutil
import re
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from outrider.checkpoints import Checkpoint, read_checkpoint
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.family import Family, ModelType
from outrider.models.pooling import ENCODERS, GGUF_ENCODERS, as_base_model, is_encoder
from outrider.sampling import BANNED_IDS

if TYPE_CHECKING:  # it imports huggingface_hub, which is slow to load
    from outrider.checkpoints.local import LocalModel

FAMILIES: list[Family] = [
    import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
    if module.ispkg and module.name not in ("drafters", "layers", "pooling")
]
_MODEL_TYPES = {name: model_type for family in FAMILIES for name, model_type in family.model_types.items()}
_GGUF_MAPPINGS = {name: mapping for family in FAMILIES for name, mapping in family.gguf_architectures.items()}
_GGUF_MAPPINGS |= GGUF_ENCODERS
# With tied embeddings these would load, and write text with a model that was trained to do something else.
_OTHER_HEAD = re.compile("Classification|QuestionAnswering|RewardModel")
_DRAFTER = re.compile(r"(DFlash2?|DSpark)(Draft|Speculator|Model)|Gemma4\w*Assistant")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """The checkpoint of a repo id, a folder or a GGUF file, completed by what its family knows of it."""
    return _with_family(read_checkpoint(model, _GGUF_MAPPINGS, revision))


def open_local(model: "LocalModel") -> Checkpoint:
    """As `open_checkpoint`, for a listed model. Neither this nor the checkpoint uses the network."""
    return _with_family(model.open(_GGUF_MAPPINGS))


def _with_family(checkpoint: Checkpoint) -> Checkpoint:
    if model_type := _MODEL_TYPES.get(str(checkpoint.config.get("model_type"))):
        checkpoint = _complete(checkpoint, model_type)
    checkpoint.check_quantisation()
    return checkpoint


def _complete(checkpoint: Checkpoint, model_type: ModelType) -> Checkpoint:
    defaults, settings = model_type.text_defaults, checkpoint.generation_config
    # The values are tuned together, so a file that has one of them takes none.
    if all(settings.get(key) is None for key in _SAMPLING_KEYS):
        settings = {**settings, **defaults.sampling}
    if defaults.suppresses_tokens and settings.get("suppress_tokens"):
        settings = {**settings, BANNED_IDS: settings["suppress_tokens"]}
    config = model_type.amend_config(checkpoint.config)
    return replace(checkpoint, config=config, generation_config=settings, text_defaults=defaults)


def build_circuit(checkpoint: Checkpoint) -> Circuit:
    """The circuit that a checkpoint's config describes, built by the family of its `model_type`."""
    config = Config(checkpoint.config, checkpoint.name)
    if _DRAFTER.search(str(config.get("architectures"))):
        raise CheckpointError(f"{checkpoint.name} is a drafter. Name the model that it is for, and this as draft_head.")
    model_type = config.text("model_type")
    if is_encoder(checkpoint):
        raise CheckpointError(
            f"{checkpoint.name} is an encoder ({model_type!r}), which embeds or reranks and cannot write text. "
            "Use `outrider embed`, `outrider serve`, or in Python, LLM.embed or LLM.rerank."
        )
    if model_type not in _MODEL_TYPES:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {model_type!r}, which Outrider does not run. "
            f"The supported values of model_type are {', '.join(_MODEL_TYPES)}; and to embed or rerank, "
            f"{', '.join(ENCODERS)}."
        )
    if _OTHER_HEAD.search(str(config.get("architectures"))):
        raise config.unsupported("architectures", "models that score or label text")
    return as_base_model(checkpoint, _MODEL_TYPES[model_type].build(config))


def load_circuit(model: str | os.PathLike[str], *, revision: str | None = None) -> Circuit:
    """The circuit of a repo id, a folder or a GGUF file, from its config alone: no weights are read or downloaded."""
    return build_circuit(open_checkpoint(model, revision))
