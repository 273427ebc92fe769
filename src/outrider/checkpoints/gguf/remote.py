"""Opens a GGUF model on the Hugging Face Hub. Only its headers are fetched until the weights are needed."""

from collections.abc import Collection, Mapping
from pathlib import Path

from outrider.checkpoints import files, hub
from outrider.checkpoints.checkpoint import Checkpoint, OnDownload
from outrider.checkpoints.gguf import kept_headers
from outrider.checkpoints.gguf.checkpoint import open_gguf
from outrider.checkpoints.gguf.names import choice_error, matching, part_names
from outrider.checkpoints.gguf.views import GgufMapping
from outrider.checkpoints.snapshot import Snapshot
from outrider.errors import CheckpointError


def open_remote(repo_id: str, tag: str, mappings: Mapping[str, GgufMapping]) -> Checkpoint:
    """Opens the model that `tag` names in the repo: from the cache if any commit's copy is whole there."""
    name = f"{repo_id}:{tag}"
    with hub.hub_call(repo_id):
        snapshots = Snapshot.all(repo_id)
    for cached in snapshots:
        found = matching(tag, cached.filenames())
        if len(found) == 1 and all(map(cached.has, part_names(found[0]))):
            return open_gguf(name, cached.folder / found[0], mappings)

    commit, repo_files = _list_files(repo_id, tag)
    found = matching(tag, repo_files)
    if len(found) != 1:
        raise choice_error(repo_id, f"has {'several files' if found else 'no file'} for {tag}", repo_files)
    parts = part_names(found[0])
    if absent := [part for part in parts if part not in repo_files]:
        raise CheckpointError(f"The repo {repo_id} lacks {absent[0]}, which is part of a split model.")
    snapshot = Snapshot.of(repo_id, commit)

    def read(path: Path, offset: int, count: int) -> bytes:
        if path.is_file():
            return files.read_bytes(path, offset, count)
        piece = snapshot, path.relative_to(snapshot.folder).as_posix(), offset, count
        with hub.hub_call(repo_id):
            return kept_headers.read(*piece) or hub.download_range(*piece)

    def fetch_weights(on_download: OnDownload | None) -> None:
        with hub.hub_call(repo_id):
            hub.download_missing(snapshot, parts, on_download)
        for part in parts:
            kept_headers.remove(snapshot, part)

    return open_gguf(name, snapshot.folder / parts[0], mappings, read, fetch_weights)


def _list_files(repo_id: str, tag: str) -> tuple[str, Collection[str]]:
    """The main branch's commit and files. Without the Hub, a commit whose headers were kept is enough for a plan."""
    try:
        return hub.list_repo(repo_id, "main")
    except CheckpointError:
        for commit, filenames in kept_headers.list_files(repo_id).items():
            found = matching(tag, filenames)
            if len(found) == 1 and set(part_names(found[0])) <= set(filenames):
                return commit, filenames
        raise
