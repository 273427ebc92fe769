"""Deletes a model from the Hub's cache. This module chooses the files, and huggingface_hub deletes them."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import scan_cache_dir

from outrider.checkpoints.gguf import copies, kept_headers
from outrider.checkpoints.gguf.names import (
    drafter_files,
    matching,
    model_files,
    part_names,
    projector_files,
    shortest_tag,
)
from outrider.checkpoints.hub import hub_call
from outrider.checkpoints.hub_name import LATEST, HubName
from outrider.checkpoints.snapshot import Snapshot, cached_repos, repo_folder
from outrider.checkpoints.usage import files_in
from outrider.errors import CheckpointError

_NO_WEIGHTS = ("", ".json", ".jinja", ".md", ".txt", ".model")  # the suffixes of configs, tokenizers and notes


@dataclass(frozen=True)
class Removal:
    """What is to be deleted of a repo: these files in every version or, with none, all of it."""

    name: HubName
    filenames: tuple[str, ...] = ()

    @property
    def files(self) -> list[Path]:
        """Those whose bytes it frees, or links to them."""
        if self.filenames:
            links, blobs = self._parts()
            return [*blobs, *(link for link in links if not link.is_symlink())]
        folder = repo_folder(self.name.repo_id)
        return [file for file in files_in(folder) if file.parent == folder / "blobs" or not file.is_symlink()]

    def execute(self) -> None:
        repo_id, folder = self.name.repo_id, repo_folder(self.name.repo_id)
        links, blobs = self._parts() if self.filenames else ([folder], [])
        with hub_call(repo_id):
            # Its own choice would go by a commit, which a fork has too, and would pass over a damaged repo.
            nothing = scan_cache_dir(folder.parent).delete_revisions()
        for paths in (links, blobs):  # so that no link is left to a blob that has gone
            strategy = replace(nothing, **{"blobs" if self.filenames else "repos": frozenset(paths)})  # type: ignore[arg-type]
            with hub_call(repo_id), suppress(OSError):
                strategy.execute()
            if left := next(filter(os.path.lexists, paths), None):
                raise CheckpointError(f"Cannot delete {left}. Check that you may write to its folder.")
        for filename in self.filenames:
            copies.forget(self.name, filename)
            for snapshot in Snapshot.all(repo_id):
                kept_headers.remove(snapshot, filename)

    def _parts(self) -> tuple[list[Path], list[Path]]:
        """The model's files in each snapshot, and the repo's blobs that no other file leads to."""
        folder, snapshots = repo_folder(self.name.repo_id), Snapshot.all(self.name.repo_id)
        places = (snapshot.folder / part for snapshot in snapshots for part in self.filenames)
        links = list(filter(os.path.lexists, places))
        kept = {_target(file) for file in files_in(folder / "snapshots") if file not in links}
        blobs = {_target(link) for link in links} - kept
        return links, [blob for blob in blobs if blob.parent == _normal(folder / "blobs")]


def find_removal(name: HubName) -> Removal | None:
    """What the name means in the Hub's cache, if anything. It is one model, and no near match: a tag must be exact."""
    repos = cached_repos()
    alike = [repo_id for repo_id in repos if repo_id.casefold() == name.repo_id.casefold()]
    if name.repo_id not in repos and len(alike) != 1:
        return None
    name = HubName(name.repo_id if name.repo_id in repos else alike[0], name.tag)
    folders = [snapshot.folder for snapshot in Snapshot.all(name.repo_id)]
    if linked := next(filter(Path.is_symlink, folders), None):  # its files are not the cache's own
        raise CheckpointError(f"{linked} is a link to {linked.resolve()}, in which rm deletes nothing.")
    filenames = {file.relative_to(folder).as_posix() for folder in folders for file in files_in(folder)}
    models, weights = model_files(filenames), sorted(each for each in filenames if each.endswith(".safetensors"))
    if name.tag is None and (weights or not models):
        return Removal(name, tuple(weights) if models else ())
    found = models if name.tag is None or name.tag == LATEST else matching(name.tag, filenames)
    if len(found) > 1:
        choices = " or ".join(f"{name.repo_id}:{shortest_tag(filename, filenames)}" for filename in found)
        raise CheckpointError(f"{name} means {len(found)} models here. Name each that is to go: {choices}.")
    if not found:
        return None
    name, parts = HubName(name.repo_id, shortest_tag(found[0], filenames)), tuple(part_names(found[0]))
    others = filenames.difference(parts, projector_files(filenames), drafter_files(filenames))
    is_downloading = any(repo_folder(name.repo_id).glob("blobs/*.incomplete"))
    is_last = models == found and not is_downloading and all(Path(each).suffix in _NO_WEIGHTS for each in others)
    return Removal(name, () if is_last else parts)  # the last takes any mmproj file and drafter with it


def _target(link: Path) -> Path:
    """Only the first step is followed: a blob may itself be a link, into a store that repos share."""
    return _normal(link.parent / link.readlink() if link.is_symlink() else link)


def _normal(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - Path.resolve would follow links
