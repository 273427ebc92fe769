"""What the encoders share: the tokens' embeddings, and the graphs around their layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from outrider.circuit import CircuitBuilder, Graph, Role, Value, Weight, Weights
from outrider.models.config import Config
from outrider.models.pooling.circuit import HEAD, ROWS
from outrider.models.pooling.recipe import Dense, Recipe

EMBEDDINGS = Weights("embeddings")


class Layer(Protocol):
    """An encoder's layer, in two halves."""

    def attend(self, c: CircuitBuilder, x: Value, w: Weights) -> Value: ...

    def finish(self, c: CircuitBuilder, x: Value, attended: Value, w: Weights) -> Value:
        """All of it in which a row stands alone."""
        ...


def embed(c: CircuitBuilder, config: Config, width: int) -> Value:
    """Of a token and its type. A model with one type has that for both texts of a pair, whatever its tokenizer says."""
    x = c.embed(Weight("embeddings.word_embeddings.weight", (config.count("vocab_size"), width), role=Role.VOCABULARY))
    types = EMBEDDINGS.tensor("token_type_embeddings.weight", config.count("type_vocab_size", 2), width)
    return c.add(x, c.constant(types) if types.shape[0] == 1 else c.look_up(types, c.given("segment", 1)))


def project(c: CircuitBuilder, x: Value, matrix: Weight, role: Role = Role.UNEVEN) -> Value:
    return c.project(x, replace(matrix, role=role))


def stack(
    c: CircuitBuilder,
    x: Value,
    layer: Layer,
    modules: Sequence[Weights],
    recipe: Recipe,
    score: Callable[[Value], Value] | None = None,
) -> dict[str, Graph]:
    """The graphs of a `PoolingCircuit`. `x` is the first layer's input."""
    *earlier, last = modules
    for w in earlier:
        x = layer.finish(c, x, layer.attend(c, x, w), w)
    attended, width = layer.attend(c, x, last), x.width
    if recipe.pooling == ("cls",):  # only one row of each item need go through the rest
        rows = c.graph(c.concat(x, attended))
        x, attended = c.split(c.given("pooled", 2 * width), width, width)
        x = layer.finish(c, x, attended, last)
    else:
        rows = c.graph(layer.finish(c, x, attended, last))
        if recipe.dense is None:
            return {ROWS: rows}
        x = c.given("pooled", len(recipe.pooling) * width)
    if recipe.dense:
        x = _dense(c, x, recipe.dense)
    return {ROWS: rows, HEAD: c.graph(score(x) if score else x)}


def tanh(c: CircuitBuilder, x: Value) -> Value:
    return c.soft_cap(x, 1.0)


def _dense(c: CircuitBuilder, x: Value, dense: Dense) -> Value:
    w = Weights("linear")
    x = project(c, x, w.tensor("weight", dense.width, x.width), Role.SENSITIVE)
    x = c.add(x, c.constant(w.tensor("bias", dense.width))) if dense.has_bias else x
    return tanh(c, x) if dense.has_tanh else x
