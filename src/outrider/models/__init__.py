"""Turns a checkpoint's config into a circuit. One file per family."""

import os
import re
from collections.abc import Callable, Mapping

from outrider.checkpoints import Checkpoint, open_checkpoint
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models import kimi, llama, qwen35
from outrider.models.config import Config

# By the config's model_type.
_FAMILIES: Mapping[str, Callable[[Config], Circuit]] = {
    "llama": llama.build,
    "qwen2": llama.build_qwen2,
    "qwen3": llama.build_qwen3,
    "qwen3_5": qwen35.build,
    "qwen3_5_text": qwen35.build,
    "qwen3_5_moe": qwen35.build_moe,
    "qwen3_5_moe_text": qwen35.build_moe,
    "qwen3_next": qwen35.build_next,
    "kimi_linear": kimi.build,
    "kimi_k3": kimi.build,
}
# With tied embeddings these would load, and write text with a model that was trained to do something else.
_OTHER_HEAD = re.compile("Classification|QuestionAnswering|RewardModel")


def build_circuit(checkpoint: Checkpoint) -> Circuit:
    config = Config(checkpoint.config, checkpoint.name)
    model_type = config.text("model_type")
    if model_type not in _FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {model_type!r}, which Outrider does not run. "
            f"The supported values of model_type are {', '.join(_FAMILIES)}."
        )
    if _OTHER_HEAD.search(str(config.get("architectures"))):
        raise config.unsupported("architectures", "models that score or label text")
    return _FAMILIES[model_type](config)


def load_circuit(model: str | os.PathLike[str]) -> Circuit:
    """The circuit of a repo id, a folder or a GGUF file, from its config alone: no weights are read or downloaded."""
    return build_circuit(open_checkpoint(model))
