"""Finds the folder in which LM Studio keeps its downloads from a repo. It is only read."""

import os
from pathlib import Path

from outrider.checkpoints import files
from outrider.errors import CheckpointError

_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")  # the second is that of older installations
_HOME_POINTER = "~/.lmstudio-home-pointer"


def find_folder(repo_id: str) -> Path | None:
    try:
        pointed = (files.read_text(_expanded(_HOME_POINTER)) or "").strip()
        folders = [_models_folder(_expanded(home)) / repo_id for home in ([pointed] if pointed else _HOMES)]
        return next((folder for folder in folders if folder.is_dir()), None)
    except (CheckpointError, OSError, ValueError):  # another program's broken settings must not stop a download
        return None


def _models_folder(home: Path) -> Path:
    chosen = (files.read_json(home / "settings.json") or {}).get("downloadsFolder")
    return _expanded(chosen) if chosen and isinstance(chosen, str) else home / "models"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - a user may have no home
