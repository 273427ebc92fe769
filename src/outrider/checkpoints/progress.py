"""Turns huggingface_hub's progress bars into calls of a plain function."""

from collections.abc import Callable
from typing import Any, Self


def silent_bar_class(on_bytes: Callable[[int], None] | None) -> Any:
    """A stand-in for tqdm that draws nothing, and passes on the number of bytes written so far."""

    class SilentBar:
        def __init__(self, *, initial: int = 0, **options: object) -> None:
            self._done_bytes = initial

        def __enter__(self) -> Self:
            return self

        def update(self, count: int) -> None:
            self._done_bytes += count
            if on_bytes is not None:
                on_bytes(self._done_bytes)

        def _ignore(self, *args: object, **options: object) -> None:
            pass

        # Without update_transfer, Xet would open a second bar for the bytes on the wire.
        __exit__ = close = set_postfix_str = update_transfer = set_transfer_postfix_str = _ignore

    return SilentBar
