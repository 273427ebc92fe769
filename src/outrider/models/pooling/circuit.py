"""A pooling model as graphs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from outrider.circuit import Graph
from outrider.models.pooling.recipe import Recipe

ROWS = "rows"  # tokens, with each one's `position` and `segment` given -> a row for each
HEAD = "head"  # an item's `pooled` rows -> its result. Not every model has one


@dataclass(frozen=True)
class PoolingCircuit:
    """An item's tokens go through `ROWS`, are pooled into one row as the recipe says, and go through any `HEAD`."""

    family: str
    graphs: Mapping[str, Graph] = field(repr=False)
    recipe: Recipe
    vocab_size: int
    longest_context: int
    aliases: tuple[tuple[str, str], ...] = field(repr=False)

    @property
    def num_parameters(self) -> int:
        return sum(weight.size for weight in {weight for graph in self.graphs.values() for weight in graph.weights})

    @property
    def width(self) -> int:
        """Of an item's result."""
        if HEAD in self.graphs:
            return self.recipe.kept(self.graphs[HEAD].output.width)
        return self.recipe.kept(len(self.recipe.pooling) * self.graphs[ROWS].output.width)
