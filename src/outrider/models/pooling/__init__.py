"""Models that turn a whole text into one vector or one score: encoders, and decoders whose files say how."""

from outrider.checkpoints import Checkpoint
from outrider.models.config import Config
from outrider.models.pooling import bert
from outrider.models.pooling.circuit import HEAD, ROWS, PoolingCircuit
from outrider.models.pooling.decoder import as_base_model, is_pooled, lacks_lm_head, read_decoder_recipe
from outrider.models.pooling.recipe import Recipe, read_recipe

__all__ = [
    "HEAD",
    "ROWS",
    "PoolingCircuit",
    "Recipe",
    "as_base_model",
    "build_pooling_circuit",
    "is_encoder",
    "is_pooled",
    "lacks_lm_head",
    "read_decoder_recipe",
]


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in bert.MODEL_TYPES


def build_pooling_circuit(checkpoint: Checkpoint) -> PoolingCircuit:
    """An encoder's circuit."""
    return bert.build(Config(checkpoint.config, checkpoint.name), read_recipe(checkpoint))
