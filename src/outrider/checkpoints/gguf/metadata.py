"""Reads GGUF metadata with checked types, and refuses the keys that no mapping read."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outrider.checkpoints.values import LARGEST_COUNT, CheckedValues
from outrider.errors import CheckpointError

STRING_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings that is decoded only on demand: a plan needs no vocabulary."""

    count: int
    data: bytes = field(repr=False)

    def decode(self) -> list[str]:
        data, unpack, end, strings = self.data, STRING_LENGTH.unpack_from, 0, []
        for _ in range(self.count):
            start = end + 8
            end = start + unpack(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


class Metadata(CheckedValues):
    """The metadata under one prefix. It notes which keys were read. A key with no default must be there."""

    def __init__(self, model: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.model, self._values, self._prefix = model, values, prefix
        self._unread = {key.removeprefix(prefix) for key in values if key.startswith(prefix)}

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def section(self, name: str) -> "Metadata":
        return Metadata(self.model, self._values, f"{self._prefix}{name}.")

    @property
    def root(self) -> "Metadata":
        """All of the file's metadata."""
        return Metadata(self.model, self._values)

    @property
    def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)]

    def get(self, key: str, default: object = None) -> Any:
        self._unread.discard(key)
        value = self._values.get(self._prefix + key, default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_COUNT) -> int:
        value = self.get(key, default)
        if isinstance(value, list) and value and set(value) <= {0, max(value)}:  # per layer; 0 for one that has none
            value = max(value)
        if type(value) is not int or not least <= value <= most:
            raise self.bad(key, f"one whole number from {least} to {most}")
        return value

    def per_layer(self, key: str, layers: int) -> list[int]:
        """A whole number for each layer, which the file may give once for all."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or any(type(each) is not int or not 0 <= each <= LARGEST_COUNT for each in values):
            raise self.bad(key, f"a whole number, or one for each of the {layers:,} layers")
        return values

    def text(self, key: str, default: str | None = None, *, among: tuple[str, ...] = ()) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or (among and value not in among):
            raise self.bad(key, f"one of those that Outrider implements: {', '.join(among)}" if among else "a string")
        return value

    def numbers(self, key: str, length: int) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != length:
            raise self.bad(key, f"a list of {length:,} numbers")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.get(key)
        if not isinstance(value, Strings):
            raise self.bad(key, "a list of strings")
        return value.decode()

    def require(self, key: str, *allowed: object) -> None:
        """Raises unless the key is absent or has one of the values that Outrider implements."""
        if key in self and self.get(key) not in allowed:
            raise self.bad(key, f"{' or '.join(map(repr, allowed))}: Outrider implements nothing else")

    def ignore(self, *prefixes: str) -> None:
        """Counts as read the keys that start so, which change nothing that Outrider computes."""
        self._unread = {key for key in self._unread if not key.startswith(prefixes)}

    def refuse_unread(self) -> None:
        if self._unread:
            keys = ", ".join(self._prefix + key[:80] for key in sorted(self._unread)[:5])
            raise CheckpointError(f"{self.model} sets {keys}, which Outrider does not implement.")

    def bad(self, key: str, expected: str) -> CheckpointError:
        found = f"{self.get(key)!r:.80}" if key in self else "missing"
        return CheckpointError(f"In {self.model}, {self._prefix}{key} is {found}, but must be {expected}.")
