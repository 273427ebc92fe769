"""Opens a GGUF model, from its headers alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from outrider.checkpoints import files
from outrider.checkpoints.checkpoint import Checkpoint, FetchWeights, ProjectorFile
from outrider.checkpoints.gguf.header import Header, ReadBytes, read_header
from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.names import part_names, projector_files
from outrider.checkpoints.gguf.store import GgufStore, check_types, widen
from outrider.checkpoints.gguf.tensor import Tensor
from outrider.checkpoints.gguf.tokenizer import GgufTokenizer
from outrider.checkpoints.gguf.views import GgufMapping, View, Views
from outrider.checkpoints.open_files import FLOAT_TYPES
from outrider.checkpoints.store import Aliases, Floats, Indices, TensorStore
from outrider.checkpoints.vocabulary import Pieces, Vocabulary
from outrider.errors import CheckpointError
from outrider.sampling import BANNED_IDS

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# How a file was made. Ollama's writer puts such keys, like all that it does not know, under the architecture's name.
_PROVENANCE = ("split.", "quantize.", "source_quantization", "source_fp8_tensors")


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """A model in a GGUF file. Whatever else lies in its folder is no part of it, but for an mmproj file."""

    headers: Sequence[Header] = field(repr=False, compare=False)
    views: Views = field(repr=False, compare=False)
    tokenizer: GgufTokenizer = field(repr=False, compare=False)
    lists_all_end_tokens = False  # the converter keeps one id of generation_config.json's list

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer.exists

    @property
    def has_lost_sampling(self) -> bool:
        return self.generation_config.keys() <= {"eos_token_id", BANNED_IDS}

    def special_token_finder(self) -> Callable[[str], bool]:
        return self.tokenizer.has_token

    def read_vocabulary(self) -> Vocabulary | Pieces | None:
        if not self.tokenizer.exists:
            return None
        if pieces := self.tokenizer.pieces():
            return pieces
        vocabulary, amend = self.tokenizer.vocabulary(), self.text_defaults.amend_vocabulary
        return amend(vocabulary) if amend else vocabulary

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.tokenizer.settings() if filename == "tokenizer_config.json" else None

    def read_text(self, filename: str) -> None:
        return None

    @property
    def weight_files(self) -> list[Path]:
        return [header.path for header in self.headers]

    @property
    def float_type(self) -> str:
        tensors = (tensor for header in self.headers for tensor in header.tensors)
        return str(max(tensors, key=lambda tensor: tensor.end - tensor.start).type.name)

    @property
    def quantised_types(self) -> Sequence[str]:
        types = (tensor.type.name for header in self.headers for tensor in header.tensors)
        return [kind for kind in types if kind not in FLOAT_TYPES]

    def stored_type(self, name: str) -> str | None:
        view = self.views.get(name)
        return view.tensor.type.name if isinstance(view, View) else None

    def block_type(self, name: str) -> str | None:
        return self.views[name].block_type if name in self.views else None

    def column_order(self, name: str) -> Indices | None:
        return self.views[name].column_order if name in self.views else None

    def _open_store(self, aliases: Aliases) -> TensorStore:
        return GgufStore(self.name, self.headers, self.views, aliases)


def open_gguf(
    name: str,
    path: Path,
    mappings: Mapping[str, GgufMapping],
    read: ReadBytes = files.read_bytes,
    fetch_weights: FetchWeights | None = None,
) -> GgufCheckpoint:
    """Opens the model that `path` is, or is a part of. With `fetch_weights`, the files need not be there yet."""
    headers = []
    for part in map(path.with_name, part_names(path.name)):
        if fetch_weights is None and not part.is_file():
            raise CheckpointError(f"{part} is missing: the model is split, and needs all its files in one folder.")
        headers.append(read_header(part, read))
        if fetch_weights is None:
            headers[-1].check_size(part.stat().st_size)
    _check_parts(headers)
    metadata = Metadata(name, headers[0].metadata)
    metadata.require("general.type", "model")
    architecture = metadata.text("general.architecture", among=tuple(mappings))
    metadata.section("prism").refuse_unread()  # weights that are stored rotated

    def read_whole(tensor: Tensor) -> Floats:
        data = read(tensor.path, tensor.start, tensor.end - tensor.start)
        if tensor.start + len(data) < tensor.end:
            raise CheckpointError(f"{name} is truncated: it ends before tensor {tensor.name!r} does.")
        return widen(np.frombuffer(data, np.uint8), tensor.type)

    shape, views = metadata.section(architecture), Views(_list_tensors(name, headers), read_whole)
    config = mappings[architecture](shape, views)
    shape.ignore(*_PROVENANCE)
    shape.refuse_unread()
    views.refuse_unused()
    tokenizer = GgufTokenizer(metadata.section("tokenizer"), is_encoders=shape.get("attention.causal") is False)
    generation_config = _read_sampling(metadata.section("general.sampling")) | {"eos_token_id": tokenizer.end_ids()}
    if suppressed := tokenizer.suppressed_ids():
        generation_config[BANNED_IDS] = suppressed
    towers = [header.path for header in headers if any(tensor.name.startswith("v.") for tensor in header.tensors)]

    def list_projectors(_: bool) -> list[ProjectorFile]:
        beside = projector_files(file.name for file in path.parent.glob("[!.]*"))
        return [ProjectorFile(file, read, fetch_weights) for file in towers] or [
            ProjectorFile(path.with_name(name)) for name in beside
        ]

    return GgufCheckpoint(
        name,
        path.parent,
        config,
        generation_config,
        fetch_weights,
        headers=headers,
        views=views,
        tokenizer=tokenizer,
        list_projectors=list_projectors,
    )


def _check_parts(headers: Sequence[Header]) -> None:
    for index, header in enumerate(headers):
        split = Metadata(str(header.path), header.metadata, "split.")
        number, count = split.count("no", 0, least=0), split.count("count", 1, least=0) or 1
        if (number, count) != (index, len(headers)):
            raise CheckpointError(
                f"{header.path} is part {number + 1} of {count} of a model, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf."
            )


def _list_tensors(name: str, headers: Sequence[Header]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for header in headers:
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{name} is damaged: it stores tensor {tensor.name!r} twice.")
    if not tensors:
        raise CheckpointError(f"{name} has no tensors, so it is not a model.")
    check_types(tensors.values())
    return tensors


def _read_sampling(sampling: Metadata) -> dict[str, Any]:
    values = {name: sampling.get(key) for key, name in _SAMPLING.items() if key in sampling}
    # As the shortest decimal that gives this f32, which is what the original config had.
    return {name: float(str(np.float32(value))) if type(value) is float else value for name, value in values.items()}
