"""Finds the folders in which LM Studio keeps its downloads, one for each repo. They are only read."""

import glob
import os
from pathlib import Path

from outrider.checkpoints import files
from outrider.errors import CheckpointError

_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")  # the second is that of older installations
_HOME_POINTER = "~/.lmstudio-home-pointer"


def find_folder(repo_id: str) -> Path | None:
    return next((root / repo_id for root in _roots() if os.path.isdir(root / repo_id)), None)  # noqa: PTH112


def list_folders() -> dict[str, Path]:
    """Each repo's folder, by its id."""
    # Not by Path.glob or Path.is_dir, which raise in a folder that may not be entered.
    found = ((name, root) for root in reversed(_roots()) for name in glob.glob("*/*/", root_dir=root))  # noqa: PTH207
    return {Path(name).as_posix(): root / name for name, root in found}


def _roots() -> list[Path]:
    try:
        pointed = (files.read_text(_expanded(_HOME_POINTER)) or "").strip()
        roots = [_models_folder(_expanded(home)) for home in ([pointed] if pointed else _HOMES)]
    except (CheckpointError, OSError, ValueError):  # another program's broken settings must not stop a download
        return []
    return [root for root in roots if os.path.isdir(root)]  # noqa: PTH112


def _models_folder(home: Path) -> Path:
    chosen = (files.read_json(home / "settings.json") or {}).get("downloadsFolder")
    return _expanded(chosen) if chosen and isinstance(chosen, str) else home / "models"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - a user may have no home
