"""Lists the models on this machine: in the Hub's cache, and in Ollama's and LM Studio's folders.

Nothing here touches the network, and neither does a checkpoint that is opened from here.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from outrider.checkpoints import lm_studio, ollama
from outrider.checkpoints.checkpoint import Checkpoint, ProjectorFile
from outrider.checkpoints.gguf import copies
from outrider.checkpoints.gguf.names import drafter_files, model_files, part_names, projector_files, shortest_tag
from outrider.checkpoints.hub_name import MAIN, HubName
from outrider.checkpoints.opening import Mappings, is_downloaded_repo, open_gguf, open_ollamas, read_configs
from outrider.checkpoints.snapshot import Snapshot, cached_repos, repo_folder
from outrider.checkpoints.usage import files_digest, files_in
from outrider.errors import CheckpointError

Source = Literal["hub", "ollama", "lm-studio"]


@dataclass(frozen=True)
class LocalModel:
    """A model, or what may be one. Opening it raises CheckpointError if its files are not whole."""

    name: str
    source: Source
    path: Path  # its folder, or its first GGUF file
    files: tuple[Path, ...]  # all that it keeps on disk, in every version. Another model may share some
    open: Callable[[Mappings], Checkpoint] = field(repr=False, compare=False)
    revision: str | None = None  # its commit, if the name alone means a version that is not here

    @property
    def version(self) -> str:
        """It changes when the name comes to mean other files, but not while those are being downloaded."""
        files = [file for file in self.files if file.is_relative_to(self.path)] if self.path.is_dir() else self.files
        return f"{self.path} {files_digest(sorted(files))}"


def local_models(named: str | None = None) -> list[LocalModel]:
    """By name. Of copies with one name, the first is the one that the name means. To ask for one name is quicker."""

    def is_wanted(part: str) -> bool:
        return named is None or part in named

    found = [model for repo_id in cached_repos() if is_wanted(repo_id) for model in _repo_models(repo_id)]
    for repo_id, folder in lm_studio.list_folders().items():
        if is_wanted(repo_id):
            found += _gguf_models(repo_id, "lm-studio", copies.whole_models(folder), [folder])
    found += (_ollama_model(name, manifest) for name, manifest in ollama.list_models() if is_wanted(name))
    return sorted((model for model in found if named in (None, model.name)), key=lambda model: model.name.casefold())


def _repo_models(repo_id: str) -> list[LocalModel]:
    """Those of one repo in the Hub's cache."""
    try:
        snapshots = Snapshot.all(repo_id)
        main, anywhere = copies.in_cache(HubName(repo_id)), dict[str, Path]()
        for snapshot in reversed(snapshots):
            anywhere |= copies.whole_models(snapshot.folder)
        models = list(_gguf_models(repo_id, "hub", anywhere | main, [each.folder for each in snapshots], main))
    except OSError:  # it is being deleted, or is another user's
        return []
    if models and not any(map(_has_weights, snapshots)):
        return models
    theirs = {os.path.realpath(file) for model in models for file in model.files}
    files = tuple(file for file in files_in(repo_folder(repo_id)) if os.path.realpath(file) not in theirs)
    current = Snapshot.at(repo_id, MAIN)
    whole = next((each for each in (current, *snapshots) if each and _has_weights(each)), None)
    revision = whole.commit if whole and whole != current else None
    path = whole.folder if whole else repo_folder(repo_id)
    return [LocalModel(repo_id, "hub", path, files, partial(_open_snapshot, whole, repo_id), revision), *models]


def without_downloads(checkpoint: Checkpoint, more_projectors: Sequence[Path] = ()) -> Checkpoint:
    """The checkpoint with only the files that are here."""
    drafters = [each for each in checkpoint.list_drafters() if os.path.isfile(each[0])]  # noqa: PTH113 - never raises
    checkpoint = replace(checkpoint, fetch_weights=None, fetch_files=None, list_drafters=drafters.copy)
    if not checkpoint.list_projectors:
        return checkpoint
    paths = [file.path for file in checkpoint.list_projectors(False) if file.path.is_file()] or more_projectors
    return replace(checkpoint, list_projectors=lambda _: [ProjectorFile(path) for path in paths])


def _has_weights(snapshot: Snapshot) -> bool:
    try:
        return snapshot.has("config.json") and snapshot.has_weights()
    except (CheckpointError, OSError):  # its index is damaged
        return False


def _open_snapshot(snapshot: Snapshot | None, repo_id: str, mappings: Mappings) -> Checkpoint:
    advice = f"`outrider pull {repo_id}` fetches what it lacks."
    if snapshot is None:
        raise CheckpointError(f"{repo_id} has no whole safetensors or GGUF model here. {advice}")

    def need(filenames: Sequence[str]) -> None:
        if not all(map(snapshot.knows, filenames)):
            raise CheckpointError(f"{repo_id} is not fully downloaded. {advice}")

    if not snapshot.has_small_files():
        need(["tokenizer_config.json", "tokenizer.json"])
    return replace(read_configs(repo_id, snapshot.folder, None), fetch_files=need)


def _gguf_models(
    repo_id: str, source: Source, found: Mapping[str, Path], folders: list[Path], main: Collection[str] | None = None
) -> Iterator[LocalModel]:
    towers, drafters = projector_files(found), drafter_files(found)
    for filename in model_files(found):
        name, path = f"{repo_id}:{shortest_tag(filename, found)}", found[filename]
        places = (folder / each for folder in folders for each in (*part_names(filename), *towers, *drafters))
        opener = partial(_open_file, name, path, [found[each] for each in towers], [found[each] for each in drafters])
        revision = None if main is None or filename in main else path.parents[filename.count("/")].name
        yield LocalModel(name, source, path, tuple(filter(Path.is_file, places)), opener, revision)


def _open_file(
    name: str, path: Path, projectors: Sequence[Path], drafters: Sequence[Path], mappings: Mappings
) -> Checkpoint:
    """A repo's files may lie in several snapshots."""
    checkpoint = replace(
        open_gguf(name, path, mappings), list_drafters=lambda: [(str(each), None) for each in drafters]
    )
    return without_downloads(checkpoint, projectors)


def _ollama_model(name: str, manifest: Path) -> LocalModel:
    if name.count("/") == 1 and is_downloaded_repo(name):
        name = f"{ollama.WEBSITE}/{name}"

    def opener(mappings: Mappings) -> Checkpoint:
        model = ollama.OllamaModel.read(name, manifest)
        if ollama.is_from_hub(manifest):  # such a name means the file alone, wherever it comes from
            return open_gguf(name, model.layers["model"], mappings)
        return open_ollamas(model, mappings)

    try:
        layers = ollama.OllamaModel.read(name, manifest).layers
    except CheckpointError:
        return LocalModel(name, "ollama", manifest, (manifest,), opener)
    return LocalModel(name, "ollama", layers["model"], (manifest, *layers.values()), opener)
