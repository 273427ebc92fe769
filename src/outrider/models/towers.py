"""Finds a model's vision tower, from its small files and headers alone."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.checkpoints import Checkpoint, TensorStore
from outrider.checkpoints.checkpoint import OnDownload, ProjectorFile
from outrider.checkpoints.reshaped import ReshapedStore
from outrider.errors import CheckpointError
from outrider.models import FAMILIES
from outrider.models.config import Config
from outrider.models.family import TowerType
from outrider.models.layers.tower import Tower

_SIZE = re.compile(r"(?<![a-z\d.])e?\d+(?:\.\d+)?[bm](?![a-z\d])")  # in a file's name: 256m, 0.8b or e4b
_PRECISIONS = ("f16", "bf16", "f32")  # of mmproj files, the best for their size first


class NoTower(CheckpointError):
    """A model has no tower that Outrider runs. The message ends the sentence "It cannot see images:"."""


@dataclass(frozen=True)
class TowerFiles:
    """A vision tower, and the checkpoint that holds its weights."""

    tower: Tower
    checkpoint: Checkpoint
    is_gguf: bool

    def download(self, on_download: OnDownload | None) -> None:
        """Fetches an mmproj file that is still on the Hub. Any other tower comes with the model."""
        if self.is_gguf and self.checkpoint.fetch_weights:
            self.checkpoint.fetch_weights(on_download)

    def open_tensors(self) -> TensorStore:
        """The caller closes the store."""
        store = self.checkpoint.open_tensors(self.tower.aliases)
        return store if self.is_gguf else ReshapedStore(store, self.tower.stored_shapes)


def find_tower(checkpoint: Checkpoint, text_width: int, file: Path | None, *, may_download: bool) -> TowerFiles:
    """The tower in `file`, or else the model's own. `may_download` lets it ask the Hub for one that is not here."""
    model_type = checkpoint.config.get("model_type")
    kinds = [kind for family in FAMILIES for kind in family.towers if model_type in kind.model_types]
    if not kinds:
        has_one = checkpoint.config.get("vision_config")
        raise NoTower("Outrider does not run this family's vision tower" if has_one else "it has no vision tower")
    if file:
        if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises for a folder that may not be entered
            raise CheckpointError(f"vision must be on, off or an mmproj file, but there is no file {file}.")
        return _from_gguf(checkpoint, kinds, ProjectorFile(file), text_width)
    if checkpoint.list_projectors:
        return _choose(checkpoint, kinds, checkpoint.list_projectors(may_download), text_width)
    if not checkpoint.config.get("vision_config"):
        raise NoTower("it has no vision tower")
    settings = _read_processor(checkpoint, may_download=may_download)
    tower = kinds[0].build(Config(checkpoint.config, checkpoint.name), settings, text_width)
    return TowerFiles(tower, checkpoint, is_gguf=False)


def _read_processor(checkpoint: Checkpoint, *, may_download: bool) -> Config:
    """A model that is here opens with no request. Without these files, it gets its family's published settings."""
    if may_download or not checkpoint.weight_files or not all(file.exists() for file in checkpoint.weight_files):
        checkpoint.need_files("processor_config.json", "preprocessor_config.json")
    combined = Config(checkpoint.read_json("processor_config.json") or {}, checkpoint.name, "processor_config.json")
    if combined.get("image_processor"):
        return combined.section("image_processor")
    return Config(checkpoint.read_json("preprocessor_config.json") or {}, checkpoint.name, "preprocessor_config.json")


def _choose(
    checkpoint: Checkpoint, kinds: Sequence[TowerType], files: Sequence[ProjectorFile], text_width: int
) -> TowerFiles:
    """Of the files that fit the model, the one whose name is most like its own.

    A folder may hold several models, and two sizes may be equally wide, so a file that names another size is left out.
    """
    own_words, own_sizes = _words(checkpoint.name) - {*_PRECISIONS}, _sizes(checkpoint.name)
    files = [file for file in files if not (own_sizes and (sizes := _sizes(file.path.name))) or sizes & own_sizes]

    def rank(file: ProjectorFile) -> tuple[int, list[bool]]:
        words = _words(file.path.name)
        return -len(words & own_words), [precision not in words for precision in _PRECISIONS]

    faults = []
    for file in sorted(files, key=rank):
        try:
            return _from_gguf(checkpoint, kinds, file, text_width)
        except CheckpointError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    raise NoTower("no mmproj file of its own lies beside it. Name one as vision, or for a repo, turn vision on")


def _sizes(name: str) -> set[str]:
    return set(_SIZE.findall(os.path.basename(name).lower()))  # noqa: PTH119


def _words(name: str) -> set[str]:
    """Those of a file's name, but for a quantisation's."""
    return set(re.findall(r"[a-z\d]+", re.sub(r"i?q\d\w*|\.gguf", "", os.path.basename(name).lower())))  # noqa: PTH119


def _from_gguf(checkpoint: Checkpoint, kinds: Sequence[TowerType], file: ProjectorFile, text_width: int) -> TowerFiles:
    from outrider.checkpoints.gguf.projector import Projector  # it imports gguf, which safetensors never need

    projector = Projector(file)
    kind = next((kind for kind in kinds if projector.kind in kind.gguf_names), kinds[0])
    if projector.kind not in kind.gguf_names or projector.text_width != text_width:
        raise CheckpointError(
            f"{projector.name} is for another model: it is of the kind {projector.kind!r:.80} and "
            f"{projector.text_width} wide, where {checkpoint.name} needs {kind.gguf_names[0]!r} and {text_width}."
        )
    own = projector.open(kind.map_gguf)
    text_config = checkpoint.config.get("text_config") or checkpoint.config
    config = Config({**own.config, "text_config": text_config}, projector.name, "metadata")
    return TowerFiles(kind.build(config, config.section("image_processor"), text_width), own, is_gguf=True)
