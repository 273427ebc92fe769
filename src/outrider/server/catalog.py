"""The models that a server may load. A request's name is only ever compared with their names, and opens nothing."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from outrider.checkpoints import Checkpoint
from outrider.checkpoints.local import local_models, without_downloads
from outrider.checkpoints.usage import files_digest
from outrider.errors import CheckpointError
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.loading.card import ModelCard, read_card
from outrider.loading.pooling import plan_pooling
from outrider.loading.share import plan_share
from outrider.models import open_checkpoint, open_local
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.client import ModelInfo
from outrider.server.pooler import MOST_RUNNING
from outrider.service import PoolingService, Service
from outrider.service.opening import files_of, load_service

Task = Literal["write text", "embed", "rerank"]

_TOKENIZER_BYTES_PER_TOKEN = 1 << 10  # no plan counts the tokenizer, or the grammars' copy of it
_MODEL_SUFFIXES = (".safetensors", ".gguf", ".json", ".jinja", ".model")  # a log may grow in a model's folder


@dataclass(frozen=True)
class Prepared:
    """What is known of a model before it is loaded."""

    card: ModelCard
    info: ModelInfo  # its bytes are what it takes of the budgets
    options: EngineOptions
    tasks: frozenset[Task] = frozenset()  # it is sure to refuse any other


class Entry:
    """One version of a model's files. Its methods block, and any thread may call them."""

    def __init__(self, name: str, open_checkpoint: Callable[[], Checkpoint], version: str, terms: "Terms") -> None:
        self.name, self.version = name, version
        self.prepared: Prepared | None = None
        self._open, self._terms, self._lock = open_checkpoint, terms, threading.Lock()

    def prepare(self) -> Prepared:
        """Plans it, once. A failure is not kept."""
        with self._lock:
            self.prepared = self.prepared or self._prepare()
            return self.prepared

    def load(self, progress: Progress) -> Service | PoolingService:
        options = self.prepare().options
        files = files_of(self._open(), options)
        if isinstance(files, ModelFiles):
            files.prompts.check_early(self._terms.params)
        return load_service(files, options, progress)

    def _prepare(self) -> Prepared:
        checkpoint, options = self._open(), self._terms.options
        files, budget = files_of(checkpoint, options), options.memory or 0
        card = read_card(files)
        if not isinstance(files, ModelFiles):
            options = self._terms.options_for(card, card.max_context)
            pooling = plan_pooling(files, options)
            files.open_tensors(pooling.circuit.aliases).close()
            info = ModelInfo(self.name, pooling.max_context, MOST_RUNNING, False, pooling.total_bytes)
            vocab_size = pooling.circuit.vocab_size
        else:
            files.open_tensors(None).close()  # so that a damaged file is found before it costs another model its place
            options = self._terms.options_for(card, files.circuit.longest_context)
            plan = (plan_memory if self._terms.is_alone else plan_share)(files, options)
            info, options, vocab_size = ModelInfo.of(self.name, plan), plan.options, plan.circuit.vocab_size
        memory_bytes = min(info.memory_bytes + _TOKENIZER_BYTES_PER_TOKEN * vocab_size, budget)
        card = card.with_vision(info.sees_images)
        tasks: dict[Task, object] = {
            "write text": isinstance(files, ModelFiles),
            "embed": "embedding" in card.capabilities,
            "rerank": "rerank" in card.capabilities or checkpoint.text_defaults.rerank_prompt,
        }
        info = info._replace(memory_bytes=memory_bytes, capabilities=card.capabilities)
        return Prepared(card, info, options, frozenset(filter(tasks.get, tasks)))


@dataclass(frozen=True)
class Terms:
    """What the server's owner has set for all its models. The options have fixed budgets."""

    options: EngineOptions
    params: SamplingParams
    is_alone: bool = False  # there is one model, which takes any name and the whole budget

    def options_for(self, card: ModelCard, longest_context: int) -> EngineOptions:
        """Among several, a model takes as much of `max_context` as it can, and options for images only if it sees."""
        options = self.options
        if self.is_alone:
            return options
        if "vision" not in card.capabilities:
            options = replace(options, vision=None, max_image_tokens=None)
        return replace(options, max_context=options.max_context and min(options.max_context, longest_context))


@dataclass(frozen=True)
class Source:
    """How to open a model with no download, and how to tell that its files have changed."""

    read_version: Callable[[], str]
    open: Callable[[], Checkpoint]

    @classmethod
    def of_path(cls, name: str, path: Path) -> "Source":
        """A folder or a file, which is opened afresh, as its owner may change it."""

        def read_version() -> str:
            files = sorted(file for file in path.glob("*") if file.suffix.lower() in _MODEL_SUFFIXES)
            return files_digest(files or [path])

        return cls(read_version, lambda: replace(open_checkpoint(path), name=name))

    @classmethod
    def of_download(cls, checkpoint: Checkpoint) -> "Source":
        """The very files that a name meant when the server started."""
        checkpoint, files = without_downloads(checkpoint), checkpoint.weight_files
        version = files_digest(files)

        def open_unchanged() -> Checkpoint:
            if files_digest(files) != version:
                raise CheckpointError("Its files have changed or gone since the server started. Start it again.")
            return checkpoint

        return cls(partial(files_digest, files), open_unchanged)


class Catalog:
    """The models that the command named or, if it named none, those that are on this machine at each look."""

    def __init__(self, terms: Terms, sources: Mapping[str, Source] | None = None) -> None:
        self.terms, self.is_named = terms, sources is not None
        self.entries: dict[str, Entry] = {}  # as of the last look
        self._sources, self._lock = sources, threading.Lock()

    def look(self) -> dict[str, Entry]:
        """The entries by name. One whose files are as they were is the same object. It blocks."""
        with self._lock:
            entries: dict[str, Entry] = {}
            for name, version, opener in self._find():
                known = self.entries.get(name)
                is_same = known and known.version == version
                entries.setdefault(name, known if known and is_same else Entry(name, opener, version, self.terms))
            self.entries = entries
            return entries

    def is_current(self, entry: Entry) -> bool:
        """Whether a look would keep it. It blocks, but reads no other model's folder."""
        return next((version for _, version, _ in self._find(entry.name)), None) == entry.version

    def _find(self, named: str | None = None) -> Iterator[tuple[str, str, Callable[[], Checkpoint]]]:
        """Each model's name, version and opener. Of those with one name, the first counts."""
        if self._sources is None:
            return ((model.name, model.version, partial(open_local, model)) for model in local_models(named))
        return ((name, each.read_version(), each.open) for name, each in self._sources.items() if named in (None, name))
