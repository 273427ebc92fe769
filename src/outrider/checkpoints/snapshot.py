"""What the Hugging Face cache holds of a repo. Nothing here touches the network.

The cache is shared with transformers, and a file appears in it only once it is whole.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outrider.checkpoints.shards import INDEX_FILE, shard_names
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE

# In the order of download. The files that `is_ready` relies on come last, so they vouch for the others.
SMALL_FILES = (
    INDEX_FILE,
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "tokenizer.json",
    "config.json",
)
_ESSENTIAL_FILES = SMALL_FILES[-3:]


@dataclass(frozen=True)
class Snapshot:
    """One commit of one repo."""

    cache: Path
    repo_id: str
    commit: str

    @classmethod
    def find(cls, cache: Path, repo_id: str) -> Self | None:
        """The commit that the cache knows as the main branch, if at least its config is there."""
        try:
            commit = (_repo_folder(cache, repo_id) / "refs" / "main").read_text(encoding="ascii").strip()
        except (OSError, UnicodeDecodeError):
            return None
        snapshot = cls(cache, repo_id, commit)
        return snapshot if commit.isalnum() and snapshot.has("config.json") else None

    @classmethod
    def all(cls, cache: Path, repo_id: str) -> list[Self]:
        """Every commit that the cache has files of, the last one changed first."""
        folders = [path for path in _repo_folder(cache, repo_id).glob("snapshots/*") if path.is_dir()]
        return [cls(cache, repo_id, path.name) for path in sorted(folders, key=lambda path: -path.stat().st_mtime)]

    @property
    def folder(self) -> Path:
        return _repo_folder(self.cache, self.repo_id) / "snapshots" / self.commit

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def filenames(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def ranges_folder(self, filename: str) -> Path:
        """For pieces of a file that is not downloaded yet."""
        return _repo_folder(self.cache, self.repo_id) / ".outrider_ranges_v1" / self.commit / filename

    def has_weights(self) -> bool:
        names = shard_names(self.folder)
        return bool(names) and all(map(self.has, names))

    def is_ready(self) -> bool:
        """Whether the Hub has no small file to add."""
        # Other programs leave no record of the optional files that a repo lacks. Once they have fetched both
        # the weights and the tokenizer, they have fetched those that it has.
        needed = _ESSENTIAL_FILES if self.has_weights() else SMALL_FILES
        return all(self.has(name) or self._absence_marker(name).exists() for name in needed)

    def record_as_main(self, repo_files: Collection[str]) -> None:
        """Lets `find` and `is_ready` answer without the network from now on."""
        for name in SMALL_FILES:
            if name not in repo_files:
                marker = self._absence_marker(name)
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        repo_folder = _repo_folder(self.cache, self.repo_id)
        (repo_folder / "refs").mkdir(exist_ok=True)
        staged = repo_folder / f"main.{os.getpid()}.{id(self)}"  # so that no reader sees half a commit id
        staged.write_text(self.commit, encoding="ascii")
        staged.replace(repo_folder / "refs" / "main")

    def _absence_marker(self, filename: str) -> Path:
        return _repo_folder(self.cache, self.repo_id) / ".no_exist" / self.commit / filename


def _repo_folder(cache: Path, repo_id: str) -> Path:
    return cache / f"models--{repo_id.replace('/', '--')}"
