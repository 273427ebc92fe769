"""Reads the headers that release d1d567f kept of GGUF files that it had planned for, but not downloaded.

Each piece is a file, `.outrider_ranges_v1/COMMIT/FILENAME/OFFSET+COUNT`, in the repo's part of the Hub's cache.
"""

import shutil
from pathlib import Path

from outrider.checkpoints.snapshot import Snapshot, repo_folder


def list_files(repo_id: str) -> dict[str, list[str]]:
    """By commit, the files of which there are pieces."""
    return {
        commit.name: [folder.relative_to(commit).as_posix() for folder in commit.rglob("*.gguf")]
        for commit in _root(repo_id).glob("*")
    }


def read(snapshot: Snapshot, filename: str, offset: int, count: int) -> bytes | None:
    piece = _root(snapshot.repo_id) / snapshot.commit / filename / f"{offset}+{count}"
    return piece.read_bytes() if piece.is_file() else None


def remove(snapshot: Snapshot, filename: str) -> None:
    shutil.rmtree(_root(snapshot.repo_id) / snapshot.commit / filename, ignore_errors=True)


def _root(repo_id: str) -> Path:
    return repo_folder(repo_id) / ".outrider_ranges_v1"
