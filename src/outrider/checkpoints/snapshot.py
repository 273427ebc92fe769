"""Says what the Hugging Face cache holds of a repo. Nothing here touches the network.

huggingface_hub keeps that cache, which transformers and other programs fill too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub  # loads a part on its first use, and a whole model in the cache never needs the API client
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from outrider.checkpoints.shards import INDEX_FILE, shard_names
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE

ESSENTIAL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
SMALL_FILES = [  # all that a checkpoint needs but its weights
    *ESSENTIAL_FILES,
    INDEX_FILE,
    TIKTOKEN_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class Snapshot:
    """The cached files of one commit of one repo."""

    repo_id: str
    folder: Path

    @classmethod
    def of(cls, repo_id: str, commit: str) -> Self:
        """The snapshot of a commit, whose folder need not exist yet."""
        return cls(repo_id, _snapshots_folder(repo_id) / commit)

    @classmethod
    def find(cls, repo_id: str) -> Self | None:
        """The commit that the cache knows as the main branch, if at least its config is there."""
        config = try_to_load_from_cache(repo_id, "config.json")
        return cls(repo_id, Path(config).parent) if isinstance(config, str) else None

    @classmethod
    def all(cls, repo_id: str) -> list[Self]:
        """Every commit that the cache has files of, the last one changed first."""
        folders = [path for path in _snapshots_folder(repo_id).glob("*") if path.is_dir()]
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
        if self.has_weights():  # a program that fetched these and the tokenizer fetched the optional files that matter
            return self._is_complete(ESSENTIAL_FILES)
        return self._is_complete(SMALL_FILES)

    def _is_complete(self, patterns: list[str]) -> bool:
        """Whether every file of the repo that matches a pattern is here."""
        # hf_hub_download leaves a mark for each name that the repo lacks; snapshot_download leaves the repo's listing.
        names = (name for name in patterns if "*" not in name)
        if all(try_to_load_from_cache(self.repo_id, name, revision=self.commit) for name in names):
            return True
        try:
            listed = [file.path for file in huggingface_hub.get_cached_repo_tree(self.repo_id, revision=self.commit)]
        except CachedRepoTreeNotFoundError:
            return False
        return all(map(self.has, filter_repo_objects(listed, allow_patterns=patterns)))


def _snapshots_folder(repo_id: str) -> Path:
    # Not by scan_cache_dir, which reads every repo and skips all of one that has a dangling branch or link.
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "snapshots")
