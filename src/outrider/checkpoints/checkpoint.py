"""An opened model: its config, its small files and the way to its weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from outrider.checkpoints import files
from outrider.checkpoints.quantised import MODELOPT_FILE, read_quantisation, refuse_modelopt
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.checkpoints.shards import shard_names
from outrider.checkpoints.store import Aliases, Indices, TensorStore
from outrider.checkpoints.text_defaults import TextDefaults
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE
from outrider.checkpoints.vocabulary import Pieces, Vocabulary

_ADDED_TOKENS_BYTES = 2 << 20  # the longest list that is known takes 1.2 MB

OnDownload = Callable[[int, int], None]  # takes the bytes done and the total, on any thread
FetchWeights = Callable[[OnDownload | None], None]


@dataclass(frozen=True)
class ProjectorFile:
    """A GGUF file that may hold a model's vision tower. With `fetch`, it need not be here yet."""

    path: Path
    read: Callable[[Path, int, int], bytes] = files.read_bytes
    fetch: FetchWeights | None = None


ListProjectors = Callable[[bool], Sequence[ProjectorFile]]  # takes whether it may ask the Hub


@dataclass(frozen=True)
class Checkpoint:
    """An opened model. Its config and tokenizer files are in `folder`; its weights may still be on the Hub."""

    name: str
    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    fetch_weights: FetchWeights | None = field(default=None, repr=False, compare=False)
    text_defaults: TextDefaults = field(default_factory=TextDefaults, repr=False)
    fetch_files: Callable[[Sequence[str]], None] | None = field(default=None, repr=False, compare=False, kw_only=True)
    list_projectors: ListProjectors | None = field(default=None, repr=False, compare=False, kw_only=True)  # if GGUF
    # The drafters in a repo of GGUF files: each one's path or name, and its revision.
    list_drafters: Callable[[], Sequence[tuple[str, str | None]]] = field(
        default=list, repr=False, compare=False, kw_only=True
    )
    lists_all_end_tokens: ClassVar[bool] = True

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").is_file() or self._tiktoken_reader is not None

    @property
    def has_lost_sampling(self) -> bool:
        """Whether it is a converted file that has no sampling defaults, though its publisher may advise some."""
        return False

    def special_token_finder(self) -> Callable[[str], bool]:
        """Says whether a special token is in the vocabulary, with no parse of that. Such tokens open tokenizer.json."""
        path = self.folder / "tokenizer.json"
        opening = files.read_bytes(path, 0, _ADDED_TOKENS_BYTES) if path.is_file() else b""
        return lambda token: f'"{token}"'.encode() in opening

    def read_vocabulary(self) -> Vocabulary | Pieces | None:
        """The tokenizer, where that is not a tokenizer.json."""
        return self._tiktoken_reader(self.folder) if self._tiktoken_reader else None

    def need_files(self, *filenames: str) -> None:
        """Downloads those of these small files that the repo has, where their absence here would be misread."""
        if self.fetch_files is not None:
            self.fetch_files(filenames)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The file's JSON object, or None if there is no such file."""
        return files.read_json(self.folder / filename)

    def read_text(self, filename: str) -> str | None:
        """The file's text with no BOM and with Unix line ends, or None if there is no such file."""
        return files.read_text(self.folder / filename)

    @property
    def weight_files(self) -> list[Path]:
        """Where its weights are, or will be once they are downloaded."""
        return [self.folder / name for name in shard_names(self.folder)]

    @property
    def float_type(self) -> str:
        """What its files say that the weights are stored as, if they are not quantised."""
        sections = [each for each in (self.config, self.config.get("text_config")) if isinstance(each, Mapping)]
        return next((str(each[key]) for each in sections for key in ("dtype", "torch_dtype") if each.get(key)), "")

    @property
    def quantised_types(self) -> Sequence[str]:
        """The ggml type of each tensor that a GGUF file has in blocks. Needs no weights."""
        return ()

    @property
    def is_quantised(self) -> bool:
        """Whether it is a GGUF file with tensors in blocks, of whichever type. Needs no weights."""
        return bool(self.quantised_types)

    @property
    def declared_block_type(self) -> str | None:
        """The ggml type that holds the quantised safetensors. Only the store knows which those are."""
        quantisation = read_quantisation(self.name, self.config)
        return quantisation.block_type if quantisation else None

    def check_quantisation(self) -> None:
        """Raises CheckpointError if the weights are in a form that is not read here. Needs no weights."""
        if read_quantisation(self.name, self.config) is None:
            refuse_modelopt(self.name, self.read_json(MODELOPT_FILE))

    def stored_type(self, name: str) -> str | None:
        """ggml's name for the type of a GGUF file's tensor, in blocks or not. Needs no weights."""
        return None

    def block_type(self, name: str) -> str | None:
        """A tensor's type of block, as `TensorStore.block_type` gives it. Needs no weights."""
        return None

    def column_order(self, name: str) -> Indices | None:
        """A tensor's order of columns, as `TensorStore.column_order` gives it. Needs no weights."""
        return None

    def open_tensors(self, aliases: Aliases = (), on_download: OnDownload | None = None) -> TensorStore:
        """Downloads any weights that are not here yet, and checks every header. The caller closes the store."""
        if self.fetch_weights is not None:
            self.fetch_weights(on_download)
        return self._open_store(aliases)

    def _open_store(self, aliases: Aliases) -> TensorStore:
        return SafetensorsStore(self.folder, aliases, read_quantisation(self.name, self.config))

    @property
    def _tiktoken_reader(self) -> Callable[[Path], Vocabulary] | None:
        return self.text_defaults.read_tiktoken if (self.folder / TIKTOKEN_FILE).is_file() else None
