"""Reads config.json with checked types. A key that is absent or null takes its default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from outrider.errors import CheckpointError

_LARGEST_COUNT = 1 << 26


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    model: str

    def get(self, key: str, default: object = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.bad(key, f"a whole number from {least} to {most}")
        return value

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

    def text(self, key: str, default: str | None = None, *, among: tuple[str, ...] = ()) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or (among and value not in among):
            raise self.bad(key, " or ".join(among) or "a string")
        return value

    def section(self, key: str) -> "Config":
        """A nested object; an empty one if it is absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.bad(key, "an object")
        return Config(value, self.model)

    def divisor(self, key: str, whole: int, default: int | None = None) -> int:
        value = self.count(key, default)
        if whole % value:
            raise self.bad(key, f"a divisor of {whole}")
        return value

    def bad(self, key: str, expected: str) -> CheckpointError:
        found = "missing" if self.get(key) is None else f"{self.values[key]!r:.80}"
        return CheckpointError(f"In the config.json of {self.model}, {key} is {found}, but must be {expected}.")


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30
