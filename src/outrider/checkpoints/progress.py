"""Turns huggingface_hub's progress bars into calls of a plain function."""

from collections.abc import Callable
from typing import Any

from huggingface_hub.utils.tqdm import tqdm


def silent_bar_class(on_bytes: Callable[[int], None] | None = None) -> type[tqdm]:
    """A progress bar that draws nothing, and passes on the number of bytes written so far."""

    class SilentBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, count: int = 1) -> None:
            self.n += count
            if on_bytes is not None:
                on_bytes(self.n)

        def _ignore(self, *args: object, **options: object) -> None:
            pass

        # Without these, Xet would open a second bar for the bytes on the wire.
        update_transfer = set_transfer_postfix_str = _ignore

    return SilentBar
