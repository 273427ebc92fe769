"""A decoder whose files say how to pool its hidden states, as Qwen3-Embedding's do."""

from dataclasses import replace

from outrider.checkpoints import Checkpoint
from outrider.checkpoints.store import Floats
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.layers.gguf import GGUF_POOLING, RANK
from outrider.models.pooling.recipe import Recipe, lists_pooling, read_recipe

_LM_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
# It may be saved as the base model. The engine always loads a head, so the embeddings stand in for one that is missing.
_ALIASES = (("model.", ""), (_LM_HEAD, "embed_tokens.weight"), (_LM_HEAD, _EMBEDDINGS))


def is_pooled(checkpoint: Checkpoint) -> bool:
    """Whether its files name a pooling step, or may have before they were damaged."""
    try:
        return lists_pooling(checkpoint)
    except CheckpointError:
        return True


def is_pooled_to_rank(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get(GGUF_POOLING) == RANK


def as_base_model(checkpoint: Checkpoint, circuit: Circuit) -> Circuit:
    return replace(circuit, aliases=(*circuit.aliases, *_ALIASES)) if is_pooled(checkpoint) else circuit


def lacks_lm_head(checkpoint: Checkpoint, circuit: Circuit) -> bool:
    """Whether the weights, which must be here, are the base model's alone. A GGUF file that pools is taken to be."""
    heads = [weight.name for weight in circuit.logits.weights if weight.name in (_LM_HEAD, _EMBEDDINGS)]
    with checkpoint.open_tensors(circuit.aliases[: -len(_ALIASES)]) as store:
        return GGUF_POOLING in checkpoint.config or not all(name in store for name in heads)


def read_answers(checkpoint: Checkpoint) -> Floats | None:
    """The rows of the LM head for yes and no, if it is a reranker's GGUF file, which keeps those alone."""
    if not is_pooled_to_rank(checkpoint):
        return None
    with checkpoint.open_tensors() as store:
        return store.read("score.weight")


def read_decoder_recipe(checkpoint: Checkpoint) -> Recipe:
    """A model with its own code may only borrow the model_type, and its vectors would be wrong without a word."""
    config = Config(checkpoint.config, checkpoint.name)
    if config.section("auto_map").get("AutoModel"):
        raise config.unsupported("auto_map", "embedding models that bring their own code")
    recipe = read_recipe(checkpoint)
    if recipe.dense:
        raise CheckpointError(f"{checkpoint.name} has a Dense module, which Outrider implements only for encoders.")
    return recipe
