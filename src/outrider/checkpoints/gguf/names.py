"""Finds a model among GGUF files by their names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from outrider.checkpoints.hub_name import LATEST, HubName
from outrider.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)[A-Z\d_]*(?=[-.])", re.IGNORECASE)
_DRAFTER = r"(?:mtp|eagle3|dflash2?|dspark)-"
_AUXILIARY_FILE = re.compile(rf"mmproj|(^|/)({_DRAFTER}|imatrix)[^/]*$|imatrix\.gguf$", re.IGNORECASE)
_DOUBTFUL_FILE = re.compile(rf"(?:{_DRAFTER}|imatrix)[^/]*$")  # llama.cpp passes these over, but some are models
_DRAFTER_FILE = re.compile(r"(?:^|/)(?:mtp|dflash2?|dspark)-[^/]*$", re.IGNORECASE)  # of the kinds that run
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's


def part_names(filename: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    match = _PART.search(filename)
    if match is None or not int(match[2]):
        return [filename]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", filename) for number in range(1, int(match[2]) + 1)]


def first_parts(filenames: Iterable[str]) -> list[str]:
    """The first file of each GGUF model, or of whatever else is in that format, in order."""
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in filenames if name.lower().endswith(".gguf")})


def model_files(filenames: Iterable[str]) -> list[str]:
    """The first file of each model. Vision projectors, lone drafters and importance matrices are no models."""
    return [name for name in first_parts(filenames) if not _AUXILIARY_FILE.search(name)]


def projector_files(filenames: Iterable[str]) -> list[str]:
    """The mmproj files, which hold vision towers."""
    return [name for name in first_parts(filenames) if "mmproj" in name.lower()]


def drafter_files(filenames: Iterable[str]) -> list[str]:
    """The files that hold a lone MTP head or block drafter."""
    return [name for name in first_parts(filenames) if _DRAFTER_FILE.search(name)]


def matching(tag: str, filenames: Collection[str]) -> list[str]:
    """The models that have just this tag, the likeliest first.

    It is a quantisation such as Q4_K_M, in any case, a file's path, or a folder's path with a slash at its end.
    """
    if tag.lower().endswith(".gguf"):
        first = part_names(tag)[0]
        return [first] if tag in filenames or first in filenames else []
    if tag.endswith("/"):
        return [name for name in _ranked(filenames) if name.startswith(tag)]
    return [name for name in _ranked(filenames) if tag_of(name) == tag.upper()]


def choose(tag: str | None, filenames: Collection[str]) -> str | None:
    """The model for a tag, or the default one.

    llama.cpp takes the first that has the tag before a dot or a dash. Here one with just that tag comes before
    those, so that F16 is never BF16 where there are both.
    """
    if tag is None or tag == LATEST:
        chosen = (choose(default, filenames) for default in _DEFAULT_TAGS)
        return next(filter(None, (*chosen, *_ranked(filenames))), None)
    near = (name for name in _ranked(filenames) if re.search(f"{re.escape(tag)}[.-]", name, re.IGNORECASE))
    return next(iter((*matching(tag, filenames), *near)), None)


def choice_error(name: HubName, filenames: Collection[str]) -> CheckpointError:
    """The error for a tag that names no model. It lists the repo's tags."""
    models, repo_id = model_files(filenames), name.repo_id
    if not models:
        return CheckpointError(f"The repo {repo_id} has no GGUF model. Give its id with no colon.")
    choices = [shortest_tag(model, models) for model in models]
    return CheckpointError(
        f"The repo {repo_id} has no file for {name.tag}. "
        f"Choose a GGUF file, as in {repo_id}:{choices[0]}, from {', '.join(choices)}."
    )


def shortest_tag(filename: str, filenames: Collection[str]) -> str:
    """A model's quantisation, if no other of these has that, or else its file's path."""
    tag = tag_of(filename)
    return tag if tag and matching(tag, filenames) == [filename] else filename


def choose_in_folder(name: str, folder: Path) -> Path | None:
    """The one GGUF model in a folder; None if the folder has none, or is a safetensors checkpoint."""
    filenames = [path.name for path in folder.glob("*") if not path.name.startswith(".")]
    models = model_files(filenames)
    if not models or ("config.json" in filenames and any(".safetensors" in filename for filename in filenames)):
        return None
    if len(models) > 1:
        raise CheckpointError(f"{name} holds several GGUF files. Give one of them: {', '.join(models)}.")
    return folder / models[0]


def _ranked(filenames: Iterable[str]) -> list[str]:
    return sorted(model_files(filenames), key=lambda name: bool(_DOUBTFUL_FILE.search(name)))


def tag_of(filename: str) -> str | None:
    tags = _TAG.findall(filename)
    return str(tags[-1]).upper() if tags else None
