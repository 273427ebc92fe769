"""How a quantised file holds a circuit's matrices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StoredAs:
    """A matrix's type in a file."""

    type: str  # ggml's name for it: Q4_K, F16
    is_reordered: bool = False  # its columns must stay in the file's order
