"""Says what the Hugging Face cache holds of a repo. Nothing here touches the network.

huggingface_hub keeps that cache, which transformers and other programs fill too.
"""

import glob
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from outrider import host
from outrider.checkpoints.hub_name import is_commit
from outrider.checkpoints.quantised import MODELOPT_FILE
from outrider.checkpoints.shards import INDEX_FILE, shard_names
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE

_NAME_CHARS = 150  # for a snapshot's folder, and a file's name within the repo
_ESSENTIAL_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
# What a checkpoint needs besides its weights, in the order of download. The essential files come last, because
# `has_small_files` takes them to vouch for the others.
SMALL_FILES = (
    INDEX_FILE,
    MODELOPT_FILE,
    TIKTOKEN_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    *_ESSENTIAL_FILES,
)
# They come with the small files, but a snapshot without them is complete: most models have none.
POOLING_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Snapshot:
    """The cached files of one commit of one repo."""

    repo_id: str
    folder: Path

    @classmethod
    def of(cls, repo_id: str, commit: str) -> Self:
        """The snapshot of a commit, whose folder need not exist yet."""
        return cls(repo_id, repo_folder(repo_id) / "snapshots" / commit)

    @classmethod
    def at(cls, repo_id: str, revision: str) -> Self | None:
        """The snapshot of a commit, or of the commit that the cache last knew a branch to be at."""
        # Not by try_to_load_from_cache, which misses a branch that was written by hand, with a newline.
        commit = revision if is_commit(revision) else read_commit(repo_folder(repo_id) / "refs" / revision)
        return cls.of(repo_id, commit) if commit and commit.isalnum() else None

    @classmethod
    def all(cls, repo_id: str) -> list[Self]:
        """Every commit that the cache has files of, the last one changed first."""
        folders = [path for path in repo_folder(repo_id).glob("snapshots/*") if path.is_dir()]
        return [cls(repo_id, path) for path in sorted(folders, key=lambda path: -path.stat().st_mtime)]

    @property
    def commit(self) -> str:
        return self.folder.name

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def knows(self, filename: str) -> bool:
        """Whether the file is here, or is marked as one that the repo lacks."""
        return bool(try_to_load_from_cache(self.repo_id, filename, revision=self.commit))

    def has_weights(self) -> bool:
        names = shard_names(self.folder)
        return bool(names) and all(map(self.has, names))

    def has_small_files(self) -> bool:
        """Whether the Hub has no small file to add."""
        # A program that fetched the weights and the tokenizer fetched the optional files that matter.
        # Nor is ModelOpt's file worth a request: it only brings an error sooner.
        needed = _ESSENTIAL_FILES if self.has_weights() else set(SMALL_FILES) - {MODELOPT_FILE}
        return all(map(self.knows, needed))

    def record_absences(self, repo_files: Collection[str], names: Collection[str] = SMALL_FILES) -> None:
        """Marks the small files that the repo lacks, in huggingface_hub's own form."""
        marks = repo_folder(self.repo_id) / ".no_exist" / self.commit
        for name in names:
            if name not in repo_files:
                (marks / name).parent.mkdir(parents=True, exist_ok=True)
                (marks / name).touch()

    def record_as(self, revision: str) -> None:
        """Points a branch here, in huggingface_hub's own form.

        That library would move the branch before a download, and so lose a model that opens if the download fails.
        """
        if self.at(self.repo_id, revision) != self:
            write_commit(self.repo_id, repo_folder(self.repo_id) / "refs" / revision, self.commit)


def read_commit(file: Path) -> str | None:
    try:
        return file.read_text(encoding="ascii").strip()
    except (OSError, UnicodeDecodeError):
        return None


def write_commit(repo_id: str, file: Path, commit: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # So that no reader sees half a commit id. Not beside the file, where it would be taken for a branch.
    staged = repo_folder(repo_id) / f"commit.{uuid.uuid4().hex}"
    staged.write_text(commit, encoding="ascii")
    host.replace_file(staged, file)


def cached_repos() -> list[str]:
    """The id of each model's repo that has a folder in the cache. A user's archives and copies may lie there too."""
    names = glob.glob("models--*/", root_dir=constants.HF_HUB_CACHE)  # noqa: PTH207 - it never raises
    return sorted(filter(_is_repo_id, (Path(name).name.removeprefix("models--").replace("--", "/") for name in names)))


def _is_repo_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True


def repo_folder(repo_id: str) -> Path:
    # Not by scan_cache_dir, which reads every repo and skips all of one that has a dangling branch or link.
    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
    return host.with_room(folder, _NAME_CHARS)
