"""Pooling models, which turn a whole text into one vector or one score, and write no text."""

from outrider.checkpoints import Checkpoint
from outrider.circuit import Circuit
from outrider.models.config import Config
from outrider.models.pooling import bert, decoder
from outrider.models.pooling.circuit import HEAD, ROWS, PoolingCircuit
from outrider.models.pooling.recipe import Recipe, lists_pooling, read_recipe

__all__ = ["HEAD", "ROWS", "PoolingCircuit", "Recipe", "is_encoder", "is_pooling_model", "pool_decoder", "pool_encoder"]


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in bert.MODEL_TYPES


def is_pooling_model(checkpoint: Checkpoint) -> bool:
    """Whether it is an encoder, or a decoder whose files say how to pool it."""
    return is_encoder(checkpoint) or lists_pooling(checkpoint)


def pool_encoder(checkpoint: Checkpoint) -> PoolingCircuit:
    return bert.build(Config(checkpoint.config, checkpoint.name), read_recipe(checkpoint))


def pool_decoder(checkpoint: Checkpoint, circuit: Circuit) -> PoolingCircuit:
    return decoder.build(checkpoint.name, circuit, read_recipe(checkpoint))
