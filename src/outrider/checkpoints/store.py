"""The interface through which a backend reads weights, whatever the format of their files."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from decimal import Context, Decimal
from typing import Self

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints.open_files import OpenFiles

Aliases = Sequence[tuple[str, str]]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


class TensorStore(ABC):
    """A model's tensors, with the names and conventions of transformers. Several threads may read at once.

    A tensor that is not stored under a name with an alias's first prefix is sought under its second.
    """

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._files = OpenFiles()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._resolve(name) in self.names

    def identity(self) -> str:
        """Hex digits that change when a file does. No weights are read, so a copy of the files has another."""
        return self._files.identity()

    def origin(self) -> str:
        """Hex digits that stand for the model's first file. By them, `outrider rm` finds what was made from it."""
        return self._files.origin()

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def check(self, name: str, shape: Sequence[int]) -> None:
        """Raises CheckpointError unless the tensor exists, can be read and has this shape."""

    @abstractmethod
    def read(self, name: str, rows: range | None = None) -> Floats:
        """A fresh C-contiguous array of the whole tensor, or of a step-1 range of its first axis."""

    def read_negative_exp(self, name: str, rows: range) -> Floats:
        """-exp of what `read` gives. Unlike NumPy's, its last bit depends on no processor or library."""
        values, context = self.read(name, rows), Context(prec=20, traps=[])
        powers = [float(context.exp(Decimal.from_float(value))) for value in values.ravel().tolist()]
        return -np.array(powers, np.float32).reshape(values.shape)

    def block_type(self, name: str) -> str | None:
        """ggml's name for a quantised type, if `read_blocks` can give the tensor. See also `column_order`."""
        return None

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        """The rows that `read` would give, in ggml's blocks: the last axis counts bytes."""
        raise ValueError(f"Tensor {name!r} is not stored in blocks.")

    def column_order(self, name: str) -> Indices | None:
        """The file's order of columns, if that cuts through blocks, so that `read_blocks` cannot undo it.

        Then its blocks hold `read(name)[:, order]`, and must be multiplied by `input[order]`.
        """
        return None

    def _resolve(self, name: str) -> str:
        others = (other + name.removeprefix(prefix) for prefix, other in self._aliases if name.startswith(prefix))
        return next((found for found in (name, *others) if found in self.names), name)


def check_rows(name: str, shape: tuple[int, ...], rows: range) -> None:
    """Raises ValueError unless `rows` is a step-1 range within the first axis."""
    if not shape or rows.step != 1 or not 0 <= rows.start <= rows.stop <= shape[0]:
        raise ValueError(f"Cannot read {rows} of tensor {name!r}, which has shape {list(shape)}.")
