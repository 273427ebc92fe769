"""Opens an adapter's folder or repo, and sorts its tensors. It knows no model."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from outrider.checkpoints import files
from outrider.checkpoints.hub_name import MAIN, HubName, parse_hub_name
from outrider.checkpoints.lora.config import CONFIG_FILE, AdapterConfig
from outrider.checkpoints.safetensors_header import read_header
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.checkpoints.store import TensorStore
from outrider.errors import CheckpointError

WEIGHTS_FILE, _PICKLE_FILE = "adapter_model.safetensors", "adapter_model.bin"
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")


class Update(NamedTuple):
    """The names of the tensors of one low-rank update."""

    module: str
    nesting: int  # a module's parameters are wrapped one around the other, so its last has 0
    is_embedding: bool
    a: str
    b: str
    magnitude: str | None  # DoRA's


@dataclass(frozen=True)
class Adapter:
    """An opened adapter. Its modules and parameters have the names that transformers gives them in memory."""

    name: str
    folder: Path
    config: AdapterConfig
    shapes: Mapping[str, tuple[int, ...]]  # by tensor
    updates: tuple[Update, ...]
    whole: Mapping[str, str]  # by parameter: the tensor that takes its place
    digest: bytes  # of all that decides a merge, wherever the files lie

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> Self:
        """A folder or, where there is none of that name, a repo, which it downloads."""
        name = os.fspath(source)
        folder = _find_folder(name)
        values = files.read_json(folder / CONFIG_FILE)
        if values is None or not (folder / WEIGHTS_FILE).is_file():
            raise _incomplete(name, {path.name for path in folder.glob("*") if path.is_file()})
        config = AdapterConfig.read(name, values)
        try:
            with (folder / WEIGHTS_FILE).open("rb") as file:
                shapes = {entry.name: entry.shape for entry in read_header(folder / WEIGHTS_FILE, file.fileno())}
                file.seek(0)
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
        except OSError as error:
            raise CheckpointError(f"Cannot read {folder / WEIGHTS_FILE}: {error.strerror}.") from None
        if not shapes:
            raise CheckpointError(f"{folder / WEIGHTS_FILE} has no tensors.")
        patterns = [(pattern.pattern, alpha) for pattern, alpha in config.alpha_patterns]
        settings = config.alpha, patterns, config.is_rank_stabilised, config.keeps_tying, sorted(config.parameters)
        digest.update(ascii(settings).encode())
        return cls(name, folder, config, shapes, *_sort_tensors(name, shapes), digest.digest())

    def open_tensors(self) -> TensorStore:
        """The caller closes the store."""
        return SafetensorsStore(self.folder, files=[WEIGHTS_FILE])

    def is_idle(self, update: Update) -> bool:
        """Whether an update changes nothing, as where training never reached its module."""
        with self.open_tensors() as store:
            return update.magnitude is None and not (store.read(update.a).any() and store.read(update.b).any())


def _sort_tensors(adapter: str, tensors: Mapping[str, object]) -> tuple[tuple[Update, ...], dict[str, str]]:
    factors: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    whole = {}
    for tensor in sorted(tensors):
        name = tensor.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            factors[match[1], match[2].count(".")][match[4]] = tensor
        elif ".original_module." not in name:  # which is the base's, beside its trained copy
            whole[_WRAPPER.sub("", name)] = tensor
    updates = []
    for (module, nesting), parts in factors.items():
        if missing := {"A", "B"} - parts.keys():
            raise CheckpointError(f"The adapter {adapter} is damaged: {module!r} has no lora_{min(missing)}.")
        is_embedding = ".lora_embedding_" in parts["A"]
        updates.append(Update(module, nesting, is_embedding, parts["A"], parts["B"], parts.get("magnitude_vector")))
    return tuple(updates), whole


def _find_folder(name: str) -> Path:
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  # leaves an unknown user as it is
    if os.path.isdir(path):  # noqa: PTH112  # never raises
        return path
    if os.path.exists(path):  # noqa: PTH110
        if path.name in (CONFIG_FILE, WEIGHTS_FILE):
            return path.parent
        raise CheckpointError(f"lora must be the folder that PEFT saved, with its {CONFIG_FILE}, but {name} is a file.")
    repo = parse_hub_name(name, None)
    if repo is None or repo.tag:
        raise CheckpointError(f"lora must be a PEFT adapter's folder or repo id, but {name} does not exist.")
    return _download(repo)


def _download(repo: HubName) -> Path:
    """As with a model, what is downloaded is used without asking the Hub, unless a URL names a branch."""
    from outrider.checkpoints import hub  # slow to import
    from outrider.checkpoints.snapshot import Snapshot

    needed, revision = (CONFIG_FILE, WEIGHTS_FILE), repo.revision or MAIN
    snapshot = Snapshot.at(repo.repo_id, revision)
    if snapshot is None or repo.is_branch or not all(map(snapshot.has, needed)):
        listing = hub.list_repo(repo)
        if not listing.filenames.issuperset(needed):
            raise _incomplete(repo.repo_id, listing.filenames)
        snapshot = Snapshot.of(repo.repo_id, listing.commit)
        with hub.hub_call(repo.repo_id):
            hub.download_missing(snapshot, needed, None)
            snapshot.record_as(revision)
    return snapshot.folder


def _incomplete(name: str, filenames: frozenset[str] | set[str]) -> CheckpointError:
    if CONFIG_FILE not in filenames:
        return CheckpointError(f"{name} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
    advice = f" Outrider does not read {_PICKLE_FILE}, a pickle. Save it again with PEFT." * (_PICKLE_FILE in filenames)
    return CheckpointError(f"The adapter {name} has no {WEIGHTS_FILE}.{advice}")
