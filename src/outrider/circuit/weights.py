"""Names for a checkpoint's tensors."""

from dataclasses import dataclass
from enum import Enum, auto


class Transform(Enum):
    """Applied once, at load."""

    NONE = auto()
    ONE_PLUS = auto()
    NEGATIVE_EXP = auto()


class Role(Enum):
    """Tells a backend how much precision a matrix deserves."""

    LAYER = auto()
    VOCABULARY = auto()  # an embedding or LM head, whose errors reach the logits directly
    DRAFT_VOCABULARY = auto()  # a draft's LM head, whose errors cost only acceptance


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]  # as stored
    transform: Transform = Transform.NONE
    rows: tuple[range, ...] | None = None  # the stored rows that are used, in order; None is all
    role: Role = Role.LAYER

    @property
    def row_ranges(self) -> tuple[range, ...]:
        return self.rows or (range(self.shape[0]),)

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.row_ranges))


@dataclass(frozen=True)
class Weights:
    """A module of the checkpoint, such as `model.layers.3.mlp`."""

    path: str

    def __getitem__(self, child: str | int) -> "Weights":
        return Weights(f"{self.path}.{child}")

    def tensor(
        self, name: str, *shape: int, transform: Transform = Transform.NONE, rows: tuple[range, ...] | None = None
    ) -> Weight:
        return Weight(f"{self.path}.{name}", shape, transform, rows)
