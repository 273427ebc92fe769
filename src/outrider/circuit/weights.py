"""Names for a checkpoint's tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import prod


class Transform(Enum):
    """A change to a weight's values, applied once, at load."""

    NONE = auto()
    ONE_PLUS = auto()
    NEGATIVE_EXP = auto()


class Role(Enum):
    """Tells a backend how much precision a matrix deserves."""

    LAYER = auto()
    ROUTER = auto()  # its errors send a token to other experts
    VOCABULARY = auto()  # an embedding or LM head, whose errors reach the logits directly
    DRAFT_VOCABULARY = auto()  # a draft's LM head, whose errors cost only acceptance
    UNEVEN = auto()  # a few of its inputs are far larger than the rest, so they are scaled even at 8 bits
    SENSITIVE = auto()  # 8 bits would cost it more than they save


@dataclass(frozen=True)
class Weight:
    """A tensor, or a stack of equal matrices: a layer's experts, or a matrix for each head.

    A stack whose name holds `{}` is stored as a tensor per member, with the member's number there. Any other is one
    tensor, [members, rows, columns] or [members * rows, columns]. Its `rows` count within each member.
    """

    name: str
    shape: tuple[int, ...]  # as stored
    transform: Transform = Transform.NONE
    rows: tuple[range, ...] | None = None  # the stored rows that are used, in order; None is all
    role: Role = Role.LAYER
    stack_size: int | None = None  # None unless it is a stack
    transposed: bool = False  # of a stack: a member's stored rows are its inputs
    # The outputs of a transposed stack that are used; None is all. Not in the repr, which stored keys depend on.
    columns: range | None = field(default=None, repr=False)
    alternatives: tuple["Weight", ...] = field(default=(), compare=False)  # how other checkpoints store the same values

    def or_stored_as(self, *alternatives: "Weight") -> "Weight":
        return replace(self, alternatives=alternatives)

    @property
    def names(self) -> list[str]:
        """Of all its tensors."""
        return [self.name.format(member) for member in range(self.stack_size or 0)] if self.is_split else [self.name]

    @property
    def is_split(self) -> bool:
        return "{}" in self.name

    @property
    def row_ranges(self) -> tuple[range, ...]:
        if self.stack_size is None or self.is_split:
            return self.rows or (range(self.shape[0]),)
        return self.rows or (range(prod(self.shape[:-1]) // self.stack_size),)

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.row_ranges))

    @property
    def out_features(self) -> int:
        """Of a matrix, or of each member."""
        return len(self.columns or range(self.shape[-1])) if self.transposed else self.num_rows

    @property
    def in_features(self) -> int:
        return self.num_rows if self.transposed else self.shape[-1]

    @property
    def size(self) -> int:
        """The number of values that are used."""
        return (
            self.stack_size * self.out_features * self.in_features
            if self.stack_size
            else self.num_rows * prod(self.shape[1:])
        )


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


def as_ranges(rows: Iterable[int]) -> tuple[range, ...]:
    """For `Weight.rows`."""
    ranges: list[range] = []
    for row in rows:
        start = ranges.pop().start if ranges and ranges[-1].stop == row else row
        ranges.append(range(start, row + 1))
    return tuple(ranges)
