"""Opens a GGUF model of a Hugging Face repo. Only its headers are fetched until the weights are needed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from outrider.checkpoints import files, hub
from outrider.checkpoints.checkpoint import Checkpoint, OnDownload, ProjectorFile
from outrider.checkpoints.gguf import copies, kept_headers
from outrider.checkpoints.gguf.checkpoint import open_gguf
from outrider.checkpoints.gguf.names import choice_error, choose, drafter_files, matching, part_names, projector_files
from outrider.checkpoints.gguf.views import GgufMapping
from outrider.checkpoints.hub_name import LATEST, MAIN, HubName
from outrider.checkpoints.snapshot import Snapshot
from outrider.errors import CheckpointError

Mappings = Mapping[str, GgufMapping]


def open_remote(name: HubName, mappings: Mappings, listing: hub.Listing | None = None) -> Checkpoint:
    """Opens the model that the name means: from a copy on this machine, if there is a whole one."""
    with hub.hub_call(name.repo_id):
        cached, studio, pulled = copies.in_cache(name), copies.in_lm_studio(name), copies.in_ollama(name)
    has_tag = name.tag not in (None, LATEST)
    if name.tag and has_tag and not name.is_branch:  # only the repo's list can say that a near match is the nearest
        if found := matching(name.tag, cached):
            return _open_copy(name, cached[found[0]], mappings, is_evident=len(found) == 1)
        if file := next((studio[filename] for filename in matching(name.tag, studio)), pulled):
            return _open_copy(name, file, mappings)
    try:
        listing = listing or hub.list_repo(name)
    except hub.ListingError as error:
        return open_unlisted(name, mappings, error)

    filename = choose(name.tag, listing.filenames)
    if filename is None:
        raise choice_error(name, listing.filenames)
    is_evident = name.tag is not None and matching(name.tag, listing.filenames) == [filename]
    if not name.is_branch:
        file = cached.get(filename) or studio.get(filename)
        if file := file or (None if has_tag else _choose_copy(name, studio) or pulled):
            return _open_copy(name, file, mappings)
    if not is_evident:
        _tell_choice(name, filename)
    return _open_on_hub(name, listing, filename, mappings)


def open_unlisted(name: HubName, mappings: Mappings, error: hub.ListingError) -> Checkpoint:
    """Opens the best that this machine has, when the Hub gives no list of the repo. Raises `error` if it has none."""
    if file := _best_copy(name):
        hub.warn_if_stale(name, error)
        return _open_copy(name, file, mappings)
    if name.tag and name.revision is None:  # a commit whose headers were kept is enough for a plan
        for commit, filenames in kept_headers.list_files(name.repo_id).items():
            found = matching(name.tag, filenames)
            if len(found) == 1 and set(part_names(found[0])) <= set(filenames):
                return _open_on_hub(name, hub.Listing(commit, frozenset(filenames)), found[0], mappings)
    raise error


def _best_copy(name: HubName) -> Path | None:
    with hub.hub_call(name.repo_id):
        cached = _choose_copy(name, copies.in_cache(name))
        return cached or _choose_copy(name, copies.in_lm_studio(name)) or copies.in_ollama(name)


def _choose_copy(name: HubName, found: Mapping[str, Path]) -> Path | None:
    filename = choose(name.tag, found)
    return found[filename] if filename else None


def _open_copy(name: HubName, file: Path, mappings: Mappings, *, is_evident: bool = False) -> Checkpoint:
    if not is_evident:
        _tell_choice(name, str(file))
    return _with_projectors(open_gguf(str(name), file, mappings), name, None)


def _tell_choice(name: HubName, file: str) -> None:
    logging.getLogger(__name__).warning("For %s, Outrider takes %s.", name, file)


def _open_on_hub(name: HubName, listing: hub.Listing, filename: str, mappings: Mappings) -> Checkpoint:
    parts, snapshot = part_names(filename), Snapshot.of(name.repo_id, listing.commit)
    if absent := [part for part in parts if part not in listing.filenames]:
        raise CheckpointError(f"The repo {name.repo_id} lacks {absent[0]}, which is part of a split model.")

    def fetch_weights(on_download: OnDownload | None) -> None:
        with hub.hub_call(name.repo_id):
            if name.revision is None or name.revision == MAIN:
                hub.download_missing(snapshot, parts, on_download)
                copies.record_as_main(name, filename, snapshot.commit)
            else:
                copies.keep_main(name, filename)
                hub.download_missing(snapshot, parts, on_download)
                snapshot.record_as(name.revision)
        for part in parts:
            kept_headers.remove(snapshot, part)

    checkpoint = open_gguf(str(name), snapshot.folder / filename, mappings, partial(_read, snapshot), fetch_weights)
    return _with_projectors(checkpoint, name, listing)


def _read(snapshot: Snapshot, path: Path, offset: int, count: int) -> bytes:
    if path.is_file():
        return files.read_bytes(path, offset, count)
    piece = snapshot, path.relative_to(snapshot.folder).as_posix(), offset, count
    with hub.hub_call(snapshot.repo_id):
        return kept_headers.read(*piece) or hub.download_range(*piece)


def _with_projectors(checkpoint: Checkpoint, name: HubName, listing: hub.Listing | None) -> Checkpoint:
    """Adds the repo's mmproj files and drafters: those here or, for a model that is yet to come, those on the Hub."""
    list_own = checkpoint.list_projectors
    assert list_own

    def list_projectors(may_ask: bool) -> Sequence[ProjectorFile]:
        with hub.hub_call(name.repo_id):
            cached = copies.in_cache(name)
        here = list_own(may_ask) or [ProjectorFile(cached[filename]) for filename in projector_files(cached)]
        if here or not (listing or may_ask):
            return here
        repo = listing or hub.list_repo(name)
        snapshot = Snapshot.of(name.repo_id, repo.commit)
        return [
            ProjectorFile(snapshot.folder / filename, partial(_read, snapshot), partial(_fetch, snapshot, filename))
            for filename in projector_files(repo.filenames)
        ]

    def list_drafters() -> Sequence[tuple[str, str | None]]:
        with hub.hub_call(name.repo_id):
            cached = copies.in_cache(name)
        here = [(str(cached[filename]), None) for filename in drafter_files(cached)]
        remote = drafter_files(listing.filenames if listing else ())
        return here or [(f"{name.repo_id}:{filename}", name.revision) for filename in remote]

    return replace(checkpoint, list_projectors=list_projectors, list_drafters=list_drafters)


def _fetch(snapshot: Snapshot, filename: str, on_download: OnDownload | None) -> None:
    with hub.hub_call(snapshot.repo_id):
        hub.download_missing(snapshot, [filename], on_download)
    kept_headers.remove(snapshot, filename)
