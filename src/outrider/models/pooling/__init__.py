"""Models that turn a whole text into one vector or one score: encoders, and decoders whose files say how."""

from outrider.checkpoints import Checkpoint
from outrider.models.config import Config
from outrider.models.pooling import bert, gguf, nomic
from outrider.models.pooling.circuit import HEAD, ROWS, PoolingCircuit
from outrider.models.pooling.decoder import (
    as_base_model,
    is_pooled,
    is_pooled_to_rank,
    lacks_lm_head,
    read_answers,
    read_decoder_recipe,
)
from outrider.models.pooling.recipe import Recipe, need_file, read_recipe

__all__ = [
    "ENCODERS",
    "GGUF_ENCODERS",
    "HEAD",
    "ROWS",
    "PoolingCircuit",
    "Recipe",
    "as_base_model",
    "build_pooling_circuit",
    "is_encoder",
    "is_pooled",
    "is_pooled_to_rank",
    "lacks_lm_head",
    "need_file",
    "read_answers",
    "read_decoder_recipe",
]

ENCODERS = {"bert": bert.build, "xlm-roberta": bert.build, "nomic_bert": nomic.build}  # by model_type
GGUF_ENCODERS = {"bert": gguf.map_bert, "nomic-bert": gguf.map_nomic_bert}  # by general.architecture


def is_encoder(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")) in ENCODERS


def build_pooling_circuit(checkpoint: Checkpoint) -> PoolingCircuit:
    """An encoder's circuit."""
    config = Config(checkpoint.config, checkpoint.name)
    return ENCODERS[config.text("model_type")](config, read_recipe(checkpoint))
