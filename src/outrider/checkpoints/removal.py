"""Deletes a model from the Hub's cache. This module chooses the files, and huggingface_hub deletes them."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import scan_cache_dir

from outrider.checkpoints.gguf import copies, kept_headers
from outrider.checkpoints.gguf.names import choose, matching, model_files, part_names, shortest_tag
from outrider.checkpoints.hub import hub_call
from outrider.checkpoints.hub_name import LATEST, HubName
from outrider.checkpoints.snapshot import Snapshot, cached_repos, repo_folder
from outrider.checkpoints.usage import files_in
from outrider.errors import CheckpointError


@dataclass(frozen=True)
class Removal:
    """What is to be deleted of a repo: one GGUF model in every version or, with no `filename`, all of it."""

    name: HubName
    filename: str | None = None

    @property
    def files(self) -> list[Path]:
        """Those whose bytes it frees, or links to them."""
        if self.filename:
            links, blobs = self._parts()
            return [*blobs, *(link for link in links if not link.is_symlink())]
        folder = repo_folder(self.name.repo_id)
        return [file for file in files_in(folder) if file.parent == folder / "blobs" or not file.is_symlink()]

    def execute(self) -> None:
        repo_id, folder = self.name.repo_id, repo_folder(self.name.repo_id)
        links, blobs = self._parts() if self.filename else ([folder], [])
        with hub_call(repo_id):
            # Its own choice would go by a commit, which a fork has too, and would pass over a damaged repo.
            nothing = scan_cache_dir(folder.parent).delete_revisions()
        for paths in (links, blobs):  # so that no link is left to a blob that has gone
            strategy = replace(nothing, **{"blobs" if self.filename else "repos": frozenset(paths)})  # type: ignore[arg-type]
            with hub_call(repo_id), suppress(OSError):
                strategy.execute()
            if left := next(filter(os.path.lexists, paths), None):
                raise CheckpointError(f"Cannot delete {left}. Check that you may write to its folder.")
        if self.filename:
            copies.forget(self.name, self.filename)
            for snapshot in Snapshot.all(repo_id):
                for part in part_names(self.filename):
                    kept_headers.remove(snapshot, part)

    def _parts(self) -> tuple[list[Path], list[Path]]:
        """The model's files in each snapshot, and the repo's blobs that no other file leads to."""
        assert self.filename
        folder, snapshots = repo_folder(self.name.repo_id), Snapshot.all(self.name.repo_id)
        places = (snapshot.folder / part for snapshot in snapshots for part in part_names(self.filename))
        links = list(filter(os.path.lexists, places))
        kept = {_target(file) for file in files_in(folder / "snapshots") if file not in links}
        blobs = {_target(link) for link in links} - kept
        return links, [blob for blob in blobs if blob.parent == _normal(folder / "blobs")]


def find_removal(name: HubName) -> Removal | None:
    """What the name means in the Hub's cache, if anything. A tag must be exact: no near match is deleted."""
    repos = cached_repos()
    alike = [repo_id for repo_id in repos if repo_id.casefold() == name.repo_id.casefold()]
    if name.repo_id not in repos and len(alike) != 1:
        return None
    name = HubName(name.repo_id if name.repo_id in repos else alike[0], name.tag)
    folders = [snapshot.folder for snapshot in Snapshot.all(name.repo_id)]
    filenames = {file.relative_to(folder).as_posix() for folder in folders for file in files_in(folder)}
    models = model_files(filenames)
    if name.tag is None:
        return Removal(name)
    found = list(filter(None, [choose(None, filenames)])) if name.tag == LATEST else matching(name.tag, filenames)
    if len(found) > 1:
        choices = " or ".join(f"{name.repo_id}:{filename}" for filename in found)
        raise CheckpointError(f"{name} means {len(found)} models here. Name one: {choices}.")
    if not found:
        return None
    name = HubName(name.repo_id, shortest_tag(found[0], filenames))
    is_last = models == found and not any(filename.endswith((".safetensors", ".bin")) for filename in filenames)
    return Removal(name, None if is_last else found[0])  # the last takes any mmproj file with it


def _target(link: Path) -> Path:
    """Only the first step is followed: a blob may itself be a link, into a store that repos share."""
    return _normal(link.parent / link.readlink() if link.is_symlink() else link)


def _normal(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - Path.resolve would follow links
