"""Finds a model among GGUF files by their names."""

import re
from collections.abc import Collection
from pathlib import Path

from outrider.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)[A-Z\d_]*(?=[-.])", re.IGNORECASE)
_AUXILIARY_FILE = re.compile(r"mmproj|(^|/)(mtp-|imatrix)[^/]*$|imatrix\.gguf$", re.IGNORECASE)


def part_names(filename: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    match = _PART.search(filename)
    if match is None or not int(match[2]):
        return [filename]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", filename) for number in range(1, int(match[2]) + 1)]


def model_files(filenames: Collection[str]) -> list[str]:
    """The first file of each model. Vision projectors, lone draft heads and importance matrices are no models."""
    found = (name for name in filenames if name.lower().endswith(".gguf") and not _AUXILIARY_FILE.search(name))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in found})


def matching(tag: str, filenames: Collection[str]) -> list[str]:
    """The models that a tag can mean. It is a quantisation such as Q4_K_M, in any case, or a file's name."""
    if tag.lower().endswith(".gguf"):
        return part_names(tag)[:1] if tag in filenames else []
    return [name for name in model_files(filenames) if _tag_of(name) == tag.upper()]


def choice_error(repo_id: str, fault: str, filenames: Collection[str]) -> CheckpointError:
    """The error for a repo in which no one model was named. It lists the repo's tags."""
    models = model_files(filenames)
    if not models:
        return CheckpointError(f"The repo {repo_id} has no GGUF model. Give its id with no colon.")
    tags = [_tag_of(name) for name in models]
    choices = [tag if tag and tags.count(tag) == 1 else name for tag, name in zip(tags, models, strict=True)]
    return CheckpointError(
        f"The repo {repo_id} {fault}. Choose a GGUF file, as in {repo_id}:{choices[0]}, from {', '.join(choices)}."
    )


def choose_in_folder(name: str, folder: Path) -> Path | None:
    """The one GGUF model in a folder; None if the folder has none, or is a safetensors checkpoint."""
    filenames = [path.name for path in folder.glob("*") if not path.name.startswith(".")]
    models = model_files(filenames)
    if not models or ("config.json" in filenames and any(".safetensors" in filename for filename in filenames)):
        return None
    if len(models) > 1:
        raise CheckpointError(f"{name} holds several GGUF files. Give one of them: {', '.join(models)}.")
    return folder / models[0]


def _tag_of(filename: str) -> str | None:
    tags = _TAG.findall(filename)
    return str(tags[-1]).upper() if tags else None
