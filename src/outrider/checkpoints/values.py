"""The checks that config.json and GGUF metadata share."""

from abc import ABC, abstractmethod
from typing import Any

from outrider.errors import CheckpointError

LARGEST_COUNT = 1 << 26


class CheckedValues(ABC):
    """Settings by key, read with checks of their types."""

    @abstractmethod
    def get(self, key: str, default: object = None) -> Any:
        """The value, unchecked."""

    @abstractmethod
    def bad(self, key: str, expected: str) -> CheckpointError:
        """The error for a value that is not what `expected` describes."""

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_positive(value):
            raise self.bad(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.bad(key, "true or false")
        return value


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30
