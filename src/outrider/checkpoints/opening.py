"""Turns the name of a model into its files."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from outrider.checkpoints import files
from outrider.checkpoints.checkpoint import Checkpoint, FetchWeights
from outrider.checkpoints.gguf.names import choose_in_folder
from outrider.checkpoints.gguf.views import GgufMapping
from outrider.checkpoints.quantised import read_quantisation
from outrider.errors import CheckpointError

_REPO_ID = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::([\w./+-]+))?", re.ASCII)


def read_checkpoint(model: str | os.PathLike[str], mappings: Mapping[str, GgufMapping]) -> Checkpoint:
    """Opens a folder or a GGUF file or, where there is none of that name, a Hugging Face repo.

    `mappings` are the GGUF architectures that can be read. Weights are downloaded only by `open_tensors`.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"A model is a GGUF file, a checkpoint folder or a Hugging Face repo id, not {model!r}.")
    try:
        path = Path(name).expanduser().absolute()
        is_folder, is_file, exists = path.is_dir(), path.is_file(), path.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names an unknown user
        raise CheckpointError(f"Cannot open {name}: {error}") from None

    if is_folder:
        gguf_file = choose_in_folder(name, path)
        return _read_configs(name, path, None) if gguf_file is None else _open_gguf(name, gguf_file, mappings)
    if is_file and (path.suffix.lower() == ".gguf" or files.read_bytes(path, 0, 4) == b"GGUF"):
        return _open_gguf(name, path, mappings)
    if exists:
        raise CheckpointError(
            f"{name} is a file, but not a GGUF file. Give the folder that holds config.json and the weights."
        )
    repo = _REPO_ID.fullmatch(name) if isinstance(model, str) else None
    if repo is None or (repo[2] is None and name.endswith(".gguf")):
        raise CheckpointError(
            f"{name} does not exist. Give a GGUF file, a checkpoint folder, "
            "or a repo id such as owner/model or owner/model:Q4_K_M."
        )
    return _open_repo(repo[1], repo[2], mappings)


# These import gguf and huggingface_hub, which a folder of safetensors never needs.
def _open_gguf(name: str, path: Path, mappings: Mapping[str, GgufMapping]) -> Checkpoint:
    from outrider.checkpoints.gguf.checkpoint import open_gguf

    return open_gguf(name, path, mappings)


def _open_repo(repo_id: str, tag: str | None, mappings: Mapping[str, GgufMapping]) -> Checkpoint:
    if tag is not None:
        from outrider.checkpoints.gguf.remote import open_remote

        return open_remote(repo_id, tag, mappings)
    from outrider.checkpoints import hub

    snapshot = hub.fetch_small_files(repo_id)
    return _read_configs(repo_id, snapshot.folder, partial(hub.fetch_weights, snapshot))


def _read_configs(name: str, folder: Path, fetch_weights: FetchWeights | None) -> Checkpoint:
    config = files.read_json(folder / "config.json")
    if config is None:
        raise CheckpointError(f"{name} has no config.json, so it is not a checkpoint folder.")
    read_quantisation(name, config)  # refuses an unknown form before anything is downloaded
    generation_config = files.read_json(folder / "generation_config.json") or {}
    return Checkpoint(name, folder, config, generation_config, fetch_weights)
