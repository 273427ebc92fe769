"""A decoder whose files say how to pool its hidden states, as Qwen3-Embedding's do."""

from dataclasses import replace

from outrider.checkpoints import Checkpoint
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.pooling.recipe import Recipe, lists_pooling, read_recipe

_LM_HEAD = "lm_head.weight"
# It may be saved as the base model. The engine always loads a head, so the embeddings stand in for one that is missing.
_ALIASES = (("model.", ""), (_LM_HEAD, "embed_tokens.weight"), (_LM_HEAD, "model.embed_tokens.weight"))


def is_pooled(checkpoint: Checkpoint) -> bool:
    """Whether its files name a pooling step, or may have before they were damaged."""
    try:
        return lists_pooling(checkpoint)
    except CheckpointError:
        return True


def as_base_model(checkpoint: Checkpoint, circuit: Circuit) -> Circuit:
    return replace(circuit, aliases=(*circuit.aliases, *_ALIASES)) if is_pooled(checkpoint) else circuit


def lacks_lm_head(checkpoint: Checkpoint, circuit: Circuit) -> bool:
    """Whether the weights, which must be here, loaded only because the embeddings stood in for the head."""
    with checkpoint.open_tensors(circuit.aliases[: -len(_ALIASES)]) as store:
        return any(weight.name == _LM_HEAD for weight in circuit.logits.weights) and _LM_HEAD not in store


def read_decoder_recipe(checkpoint: Checkpoint) -> Recipe:
    """A model with its own code may only borrow the model_type, and its vectors would be wrong without a word."""
    config = Config(checkpoint.config, checkpoint.name)
    if config.section("auto_map").get("AutoModel"):
        raise config.unsupported("auto_map", "embedding models that bring their own code")
    return read_recipe(checkpoint)
