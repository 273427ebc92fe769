"""Shows some of a store's tensors in other shapes."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

from outrider.checkpoints.store import Floats, TensorStore


class ReshapedStore(TensorStore):
    """Gives a tensor of `stored_shapes` in the shape that it was checked for, such as a convolution as a matrix.

    Closing it closes the store behind it.
    """

    def __init__(self, store: TensorStore, stored_shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(())
        self._store, self._stored_shapes = store, stored_shapes
        self._shapes: dict[str, tuple[int, ...]] = {}

    def close(self) -> None:
        self._store.close()

    def __contains__(self, name: object) -> bool:
        return name in self._store

    def identity(self) -> str:
        return self._store.identity()

    def origin(self) -> str:
        return self._store.origin()

    @property
    def names(self) -> Collection[str]:
        return self._store.names

    def check(self, name: str, shape: Sequence[int]) -> None:
        self._store.check(name, self._stored_shapes.get(name, shape))
        if name in self._stored_shapes:
            assert prod(shape) == prod(self._stored_shapes[name])
            self._shapes[name] = tuple(shape)

    def read(self, name: str, rows: range | None = None) -> Floats:
        if name not in self._shapes:
            return self._store.read(name, rows)
        values = self._store.read(name).reshape(self._shapes[name])
        return values if rows is None else values[rows.start : rows.stop].copy()
