"""A model's files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.checkpoints import files
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.checkpoints.store import Aliases, Indices, TensorStore


@dataclass(frozen=True)
class Checkpoint:
    """A model whose small files are all in `folder`. Its weights may still be on the Hub."""

    name: str
    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    fetch_weights: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The file's JSON object, or None if there is no such file."""
        return files.read_json(self.folder / filename)

    def read_text(self, filename: str) -> str | None:
        """The file's text with no BOM and with Unix line ends, or None if there is no such file."""
        return files.read_text(self.folder / filename)

    @property
    def is_quantised(self) -> bool:
        """Whether it is a GGUF file with tensors in blocks, of whichever type. Needs no weights."""
        return False

    def block_type(self, name: str) -> str | None:
        """What the store's method will say. Needs no weights."""
        return None

    def column_order(self, name: str) -> Indices | None:
        """What the store's method will say. Needs no weights."""
        return None

    def open_tensors(self, aliases: Aliases = ()) -> TensorStore:
        """Downloads any weights that are not here yet, and checks every header. The caller closes the store."""
        if self.fetch_weights is not None:
            self.fetch_weights()
        return self._open_store(aliases)

    def _open_store(self, aliases: Aliases) -> TensorStore:
        return SafetensorsStore(self.folder, aliases)
