"""Opens the vision tower of a GGUF model: an mmproj file or, where Ollama wrote it, a part of the model's own file."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.checkpoints.checkpoint import Checkpoint, ProjectorFile
from outrider.checkpoints.gguf.header import Header, read_header
from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.store import GgufStore, check_types
from outrider.checkpoints.gguf.tensor import Tensor
from outrider.checkpoints.gguf.views import GgufMapping, Views
from outrider.checkpoints.store import Aliases, Floats, TensorStore
from outrider.errors import CheckpointError

_TOWER_TENSORS, _SOUND_TENSORS = ("v.", "mm."), "mm.a."


@dataclass(frozen=True, kw_only=True)
class _TowerCheckpoint(Checkpoint):
    headers: Sequence[Header] = field(repr=False, compare=False)
    views: Views = field(repr=False, compare=False)

    def _open_store(self, aliases: Aliases) -> TensorStore:
        return GgufStore(self.name, self.headers, self.views, aliases)


class Projector:
    """The header of a file with a vision tower."""

    def __init__(self, file: ProjectorFile) -> None:
        self.name, self._file = str(file.path), file
        self._header = read_header(file.path, file.read)
        if file.fetch is None:
            self._header.check_size(file.path.stat().st_size)
        metadata = Metadata(self.name, self._header.metadata)
        architecture = metadata.text("general.architecture")
        self._meta = metadata.section(f"{architecture}.vision")
        # llama.cpp's name for the tower, or Ollama's for the model, and the width of the embeddings that it gives.
        self.kind = self._meta.text("projector_type", metadata.text("clip.projector_type", architecture))
        self.text_width = self._meta.count("projection_dim", metadata.count(f"{architecture}.embedding_length", 1))

    def open(self, mapping: GgufMapping) -> Checkpoint:
        """The tower as a checkpoint. Its config has a `vision_config`, and perhaps an `image_processor`."""
        tensors = {tensor.name: tensor for tensor in self._header.tensors if tensor.name.startswith(_TOWER_TENSORS)}
        if not tensors:
            raise CheckpointError(f"{self.name} has no vision tower.")
        check_types(tensors.values())
        views = Views(tensors, _unread)
        config = mapping(self._meta, views)
        views.ignore(_SOUND_TENSORS)
        views.refuse_unused()
        file = self._file
        return _TowerCheckpoint(
            self.name, file.path.parent, config, {}, file.fetch, headers=[self._header], views=views
        )


def _unread(tensor: Tensor) -> Floats:
    raise AssertionError(f"A tower's config comes from its header, not from {tensor.name}.")
