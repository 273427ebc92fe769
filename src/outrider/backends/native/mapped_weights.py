"""Weights that stay in the weight cache's entry. The system reads their pages when asked, and drops them at will."""

import contextlib
import logging
from collections.abc import Mapping, Sequence

from outrider import host
from outrider.backends import Bytes
from outrider.backends.native.cache_entry import Entry
from outrider.circuit import Weight
from outrider.errors import CheckpointError


class MappedWeights:
    """One mapping of an entry, and which parts of it have been checked."""

    def __init__(self, entry: Entry, indices: Mapping[Weight, int]) -> None:
        """`indices` has each mapped weight's index in the entry."""
        self._entry, self._indices = entry, indices
        # A fault on a huge page would also read the neighbouring experts, and give them memory.
        self._memory = host.map_file(entry.descriptor, entry.weights[-1][-1], in_huge_pages=False)
        self.used_parts: dict[Weight, set[int]] = {weight: set() for weight in indices}

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._indices

    def data(self, weight: Weight) -> Bytes:
        bounds = self._entry.weights[self._indices[weight]]
        return self._memory[bounds[0] : bounds[-1]]

    def slabs(self, weight: Weight) -> tuple[Bytes, int]:
        """A weight less its tail, and the bytes of each slab."""
        bounds = self._entry.weights[self._indices[weight]]
        return self._memory[bounds[0] : bounds[-2]], bounds[1] - bounds[0]

    def check(self, weights: Sequence[Weight], parts: list[int]) -> None:
        """Checks these parts of each weight, unless they were before. A damaged entry is discarded."""
        try:
            for weight in weights:
                self._entry.check(self._indices[weight], sorted(set(parts) - self.used_parts[weight]))
                self.used_parts[weight].update(parts)
        except OSError as error:
            logging.getLogger(__name__).error("Cannot use the cached weights %s: %s.", self._entry.path, error.strerror)
            with contextlib.suppress(OSError):
                self._entry.discard()
            raise CheckpointError(
                f"Cannot read {weight.name} from the weight cache: {error.strerror}. "
                "Start the model again, and its weights will be packed anew."
            ) from None
