"""Opens a GGUF model on the Hugging Face Hub. Only its headers are fetched until the weights are needed."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import constants

from outrider.checkpoints import files, hub
from outrider.checkpoints.checkpoint import Checkpoint, OnDownload
from outrider.checkpoints.gguf.checkpoint import open_gguf
from outrider.checkpoints.gguf.names import choice_error, matching, part_names
from outrider.checkpoints.gguf.views import GgufMapping
from outrider.checkpoints.snapshot import Snapshot
from outrider.errors import CheckpointError


def open_remote(repo_id: str, tag: str, mappings: Mapping[str, GgufMapping]) -> Checkpoint:
    name, cache = f"{repo_id}:{tag}", Path(constants.HF_HUB_CACHE)
    for cached in Snapshot.all(cache, repo_id):
        found = matching(tag, cached.filenames())
        if len(found) == 1 and all(map(cached.has, part_names(found[0]))):
            return open_gguf(name, cached.folder / found[0], mappings)

    commit, repo_files = hub.list_repo(repo_id, "main")
    found = matching(tag, repo_files)
    if len(found) != 1:
        raise choice_error(repo_id, f"has {'several files' if found else 'no file'} for {tag}", repo_files)
    parts = part_names(found[0])
    if absent := [part for part in parts if part not in repo_files]:
        raise CheckpointError(f"The repo {repo_id} lacks {absent[0]}, which is part of a split model.")
    snapshot = Snapshot(cache, repo_id, commit)

    def read(path: Path, offset: int, count: int) -> bytes:
        return _read_range(snapshot, path.relative_to(snapshot.folder).as_posix(), offset, count)

    def fetch_weights(on_download: OnDownload | None) -> None:
        with hub.hub_call(repo_id):
            hub.download_missing(snapshot, parts, on_download)
        for part in parts:
            shutil.rmtree(snapshot.ranges_folder(part), ignore_errors=True)

    return open_gguf(name, snapshot.folder / parts[0], mappings, read, fetch_weights)


def _read_range(snapshot: Snapshot, filename: str, offset: int, count: int) -> bytes:
    """Kept on disk, because one start opens the model several times."""
    if snapshot.has(filename):
        return files.read_bytes(snapshot.folder / filename, offset, count)
    kept = snapshot.ranges_folder(filename) / f"{offset}+{count}"
    with hub.hub_call(snapshot.repo_id):
        if kept.is_file():
            return kept.read_bytes()
        data = hub.download_range(snapshot, filename, offset, count)
        kept.parent.mkdir(parents=True, exist_ok=True)
        staged = kept.with_name(f"staged.{os.getpid()}.{id(data)}")  # so that no reader sees half of it
        staged.write_bytes(data)
        staged.replace(kept)
    return data
