"""Says what the Hugging Face cache holds of a repo. Nothing here touches the network.

huggingface_hub keeps that cache, which transformers and other programs fill too.
"""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from outrider.checkpoints.shards import INDEX_FILE, shard_names
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE

_ESSENTIAL_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
# What a checkpoint needs besides its weights, in the order of download. The essential files come last, because
# `has_small_files` takes them to vouch for the others.
SMALL_FILES = (
    INDEX_FILE,
    TIKTOKEN_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    *_ESSENTIAL_FILES,
)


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
    def find(cls, repo_id: str) -> Self | None:
        """The commit that the cache knows as the main branch, if at least its config is there."""
        try:  # not by try_to_load_from_cache, which misses a branch that was written by hand, with a newline
            commit = (repo_folder(repo_id) / "refs" / "main").read_text(encoding="ascii").strip()
        except (OSError, UnicodeDecodeError):
            return None
        snapshot = cls.of(repo_id, commit)
        return snapshot if commit.isalnum() and snapshot.has("config.json") else None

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

    def filenames(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def has_weights(self) -> bool:
        names = shard_names(self.folder)
        return bool(names) and all(map(self.has, names))

    def has_small_files(self) -> bool:
        """Whether the Hub has no small file to add."""
        # A program that fetched the weights and the tokenizer fetched the optional files that matter.
        needed = _ESSENTIAL_FILES if self.has_weights() else SMALL_FILES
        return all(try_to_load_from_cache(self.repo_id, name, revision=self.commit) for name in needed)

    def record_as_main(self, repo_files: Collection[str]) -> None:
        """Marks the small files that the repo lacks, and points the main branch here, in huggingface_hub's own forms.

        That library would move the branch before a download, and so lose a model that opens if the download fails.
        """
        repo = repo_folder(self.repo_id)
        marks = repo / ".no_exist" / self.commit
        for folder in (marks, repo / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        for name in SMALL_FILES:
            if name not in repo_files:
                (marks / name).touch()
        staged = repo / f"main.{uuid.uuid4().hex}"  # so that no reader sees half a commit id
        staged.write_text(self.commit, encoding="ascii")
        staged.replace(repo / "refs" / "main")


def repo_folder(repo_id: str) -> Path:
    # Not by scan_cache_dir, which reads every repo and skips all of one that has a dangling branch or link.
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
