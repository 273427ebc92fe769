"""Describes a checkpoint's tensors in terms of those that the converter made of them. Nothing here reads a file."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.tensor import Tensor
from outrider.checkpoints.store import Floats, Indices
from outrider.errors import CheckpointError

_STACK_MEMBER = re.compile(r"(.*\.)(0|[1-9]\d{0,8})(\..*)")  # the last number in a name

Order = Callable[[Indices], Indices]  # from an index in the checkpoint to its index in the file


@dataclass(frozen=True)
class View:
    """A checkpoint's tensor, as rows of `width` values picked from one stored tensor."""

    tensor: Tensor
    width: int
    shape: tuple[int, ...]
    rows: Order = np.asarray
    columns: Order | None = None
    transform: Callable[[Floats], Floats] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        is_plain_vector = len(tensor.shape) == 1 and tensor.block_values == 1
        return cls(tensor, 1 if is_plain_vector else tensor.shape[-1], tensor.shape)

    def mismatch(self, expected: str) -> CheckpointError:
        tensor = self.tensor
        return CheckpointError(
            f"Tensor {tensor.name!r} in {tensor.path} has shape {list(tensor.shape)}, "
            f"but the file's metadata calls for {expected}."
        )

    def expect_rows(self, count: int) -> "View":
        if self.shape[0] != count or math.prod(self.shape) != count * self.width:
            raise self.mismatch(f"{count:,} rows")
        return self

    def expect(self, *shape: int) -> "View":
        if self.shape != shape:
            raise self.mismatch(str(list(shape)))
        return self

    def pick(self, order: Order, *shape: int) -> "View":
        """The rows that `order` picks, in the same shape unless one is given."""
        return replace(self, rows=lambda rows: self.rows(order(rows)), shape=shape or self.shape)

    def cut(self, first: int, count: int) -> "View":
        return self.pick(lambda rows: rows + first, count, *self.shape[1:])

    def reshape(self, *shape: int) -> "View":
        if math.prod(shape) != math.prod(self.shape) or math.prod(shape[1:]) % self.width:
            raise self.mismatch(str(list(shape)))
        return replace(self, shape=shape)

    def flattened(self) -> "View":
        """The values of a whole tensor of floats, as one vector."""
        if self.tensor.block_values > 1:
            raise self.mismatch(f"floats, and not {self.tensor.type.name}")
        return replace(self, width=1, shape=(math.prod(self.shape),))

    def transformed(self, transform: Callable[[Floats], Floats]) -> "View":
        return replace(self, transform=transform)

    @property
    def block_type(self) -> str | None:
        is_whole = self.transform is None and len(self.shape) > 1 and self.shape[-1] == self.width
        return self.tensor.type.name if is_whole and self.tensor.block_values > 1 else None

    @property
    def block_order(self) -> Indices | None:
        """The order of a row's blocks, if the columns were moved, and only in whole blocks."""
        if self.columns is None:
            return None
        size = self.tensor.block_values
        columns = self.columns(np.arange(self.width)).reshape(-1, size)
        blocks = columns[:, 0] // size
        return blocks if np.array_equal(columns, blocks[:, None] * size + np.arange(size)) else None

    @property
    def column_order(self) -> Indices | None:
        if self.columns is None or self.block_type is None or self.block_order is not None:
            return None
        return np.argsort(self.columns(np.arange(self.width)))


class _Absent(View):
    """Stands for a tensor that a file may lack, and takes any shape. It is never read."""

    def expect_rows(self, count: int) -> View:
        return self

    def expect(self, *shape: int) -> View:
        return self

    def reshape(self, *shape: int) -> View:
        return self

    def flattened(self) -> View:
        return self


@dataclass(frozen=True)
class JoinedView:
    """A checkpoint's matrix that the file keeps in several tensors.

    Its rows come in groups. `join` makes them from the same range of the first axis of each part.
    """

    parts: tuple[View, ...]
    shape: tuple[int, int]
    join: Callable[..., Floats]
    block_type = None
    column_order = None

    def mismatch(self, expected: str) -> CheckpointError:
        return self.parts[0].mismatch(expected)


def log_rates(stored: Floats) -> Floats:
    """The transform for the logarithms of decay rates, of which a file holds -exp."""
    return np.log(-stored)


def strided(group: int, first: int, count: int) -> Order:
    """The order that picks `count` rows, from the `first` on, of each `group` rows."""
    return lambda rows: rows // count * group + first + rows % count


def transposed(outer: int, inner: int, run: int = 1, *, first: int = 0) -> Order:
    """The order that swaps two axes.

    From `first` on, the checkpoint's indices run over [..., outer, inner, run], and the file's over
    [..., inner, outer, run].
    """

    def order(indices: Indices) -> Indices:
        rest, step = np.divmod(indices - first, run)
        rest, b = np.divmod(rest, inner)
        rest, a = np.divmod(rest, outer)
        return np.where(indices < first, indices, first + ((rest * inner + b) * outer + a) * run + step)

    return order


class Views(Mapping[str, View | JoinedView]):
    """A file's tensors under a checkpoint's names. A mapping fills it, and must use every stored tensor."""

    def __init__(self, tensors: Mapping[str, Tensor], read: Callable[[Tensor], Floats]) -> None:
        self._tensors, self._read = tensors, read
        self._unused = set(tensors)
        self._needed_prefix = ""
        self._views: dict[str, View | JoinedView] = {}
        self._stacks: dict[str, View] = {}  # a view for each expert, made here, would slow the largest models' plans

    def __getitem__(self, name: str) -> View | JoinedView:
        if name in self._views or not (match := _STACK_MEMBER.fullmatch(name)):
            return self._views[name]
        stack, member = self._stacks[f"{match[1]}{{}}{match[3]}"], int(match[2])
        if member >= stack.shape[0]:
            raise KeyError(name)
        return stack.pick(lambda rows: rows + member * stack.shape[1], *stack.shape[1:])

    def __iter__(self) -> Iterator[str]:
        yield from self._views
        for name, stack in self._stacks.items():
            yield from map(name.format, range(stack.shape[0]))

    def __len__(self) -> int:
        return len(self._views) + sum(stack.shape[0] for stack in self._stacks.values())

    def __setitem__(self, name: str, view: View | JoinedView) -> None:
        self._views[name] = view

    def add_stack(self, name: str, view: View) -> None:
        """Adds tensors that the file stacks, such as experts. `{}` stands for the last number in their names."""
        self._stacks[name] = view

    def is_stored(self, stored: str) -> bool:
        return stored in self._tensors

    def need_only(self, prefix: str) -> None:
        """Lets a whole model's mapping serve a file that holds one part of it: the tensors whose names start so."""
        self._needed_prefix = prefix

    def take(self, stored: str) -> View:
        """A view of a whole stored tensor, which then counts as used."""
        if stored not in self._tensors:
            other = next(iter(self._tensors.values()))
            if not stored.startswith(self._needed_prefix):
                return _Absent(other, 1, (1, 1))
            raise CheckpointError(f"Tensor {stored!r} is missing from {other.path}.")
        self._unused.discard(stored)
        return View.of(self._tensors[stored])

    def rename(self, prefix: str, stored_prefix: str, names: Mapping[str, str], suffix: str = ".weight") -> None:
        """Adds tensors that the converter only renamed. `names` go from the checkpoint's to the file's."""
        for name, stored in names.items():
            self[prefix + name + suffix] = self.take(stored_prefix + stored + suffix)

    def read_vector(self, stored: str, length: int) -> list[float]:
        """The values of a stored vector, for the few that are part of the config."""
        values: list[float] = self._read(self.take(stored).expect_rows(length).reshape(length).tensor).tolist()
        return values

    def ignore(self, *prefixes: str) -> None:
        """Counts as used the stored tensors whose names start so."""
        self._unused = {stored for stored in self._unused if not stored.startswith(prefixes)}

    def refuse_unused(self) -> None:
        if self._unused:
            tensor = self._tensors[min(self._unused)]
            raise CheckpointError(
                f"{tensor.path} has the tensor {tensor.name!r}, which belongs to a feature that Outrider does not "
                "implement for this architecture."
            )


# Undoes the converter for one architecture: given the keys under its name, fills the views and returns config.json.
GgufMapping = Callable[[Metadata, Views], dict[str, Any]]
