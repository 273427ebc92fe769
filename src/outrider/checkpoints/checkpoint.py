"""Turns the name of a model into its files."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from outrider.checkpoints import files
from outrider.checkpoints.shards import gguf_error
from outrider.checkpoints.store import TensorStore
from outrider.errors import CheckpointError

_REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    """A model whose small files are all in `folder`. Its weights may still be on the Hub."""

    name: str
    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    fetch_weights: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The file's JSON object, or None if there is no such file."""
        return files.read_json(self.folder / filename)

    def read_text(self, filename: str) -> str | None:
        """The file's text with no BOM and with Unix line ends, or None if there is no such file."""
        return files.read_text(self.folder / filename)

    def open_tensors(self, aliases: Sequence[tuple[str, str]] = ()) -> TensorStore:
        """Downloads any weights that are not here yet, and checks every header. The caller closes the store."""
        if self.fetch_weights is not None:
            self.fetch_weights()
        return TensorStore(self.folder, aliases)


def open_checkpoint(
    model: str | os.PathLike[str], *, on_download: Callable[[int, int], None] | None = None
) -> Checkpoint:
    """Opens a folder or, where there is none of that name, a Hugging Face repo.

    Weights are downloaded only by `open_tensors`, which then calls `on_download(done_bytes, total_bytes)`,
    possibly from another thread. It is never called for weights that are already here.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"A model is a checkpoint folder or a Hugging Face repo id, not {model!r}.")
    try:
        path = Path(name).expanduser().absolute()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names an unknown user
        raise CheckpointError(f"Cannot open {name}: {error}") from None

    if is_folder:
        return _read_configs(name, path, None)
    if path.suffix.lower() == ".gguf":
        raise gguf_error(name)
    if exists:
        raise CheckpointError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(model, str) or not _REPO_ID.fullmatch(name):
        raise CheckpointError(f"{name} does not exist. Give a checkpoint folder, or a repo id such as owner/model.")

    from outrider.checkpoints import hub  # imports huggingface_hub, which a folder never needs

    snapshot = hub.fetch_small_files(name)
    return _read_configs(name, snapshot.folder, partial(hub.fetch_weights, snapshot, on_download))


def _read_configs(name: str, folder: Path, fetch_weights: Callable[[], None] | None) -> Checkpoint:
    config = files.read_json(folder / "config.json")
    if config is None:
        if any(folder.glob("*.gguf")):
            raise gguf_error(name)
        raise CheckpointError(f"{name} has no config.json, so it is not a checkpoint folder.")
    generation_config = files.read_json(folder / "generation_config.json") or {}
    return Checkpoint(name, folder, config, generation_config, fetch_weights)
