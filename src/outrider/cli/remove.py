"""`outrider rm`. huggingface_hub is slow to import, so that waits until it runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.backends.packed_copies import packed_copies
from outrider.checkpoints.gguf.names import part_names
from outrider.checkpoints.hub_name import LATEST, parse_hub_name
from outrider.checkpoints.local_names import find_name
from outrider.checkpoints.usage import disk_bytes
from outrider.cli import output
from outrider.errors import CheckpointError
from outrider.sizes import format_size

if TYPE_CHECKING:
    from outrider.checkpoints.local import LocalModel
    from outrider.checkpoints.removal import Removal

_Listed = Mapping[str, "LocalModel"]
_OWNERS = {"ollama": "Ollama's: delete them with `ollama rm`", "lm-studio": "LM Studio's: delete them there"}


def remove(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="A name from `outrider list`.")],
    only_packed: Annotated[
        bool, typer.Option("--packed", help="Delete only the packed copies, of any model: a path or Ollama's too.")
    ] = False,
) -> None:
    """Delete a model from the Hugging Face cache, with its packed copies.

    The repo's other models stay. So do Ollama's and LM Studio's files.
    """
    from outrider.checkpoints.local import local_models
    from outrider.checkpoints.removal import find_removal

    listed = {model.name: model for model in reversed(local_models())}
    if only_packed:
        for text, packed in [(text, packed_copies(_files(text, listed))) for text in models]:
            size = format_size(disk_bytes(packed))
            _delete(packed)
            output.write(f"Deleted the packed copies of {text}: {size}.\n" if packed else f"{text} is not packed.\n")
        return
    for name in dict.fromkeys([_find(text, listed).name for text in models]):
        if removal := find_removal(name):  # again, as it may now be the repo's last
            files = removal.files
            packed = packed_copies(files)
            files_bytes, packed_bytes = disk_bytes(files), disk_bytes(packed)
            _delete(packed)
            removal.execute()
            copies = f", and {format_size(packed_bytes)} packed" * bool(packed)
            output.write(f"Deleted {removal.name}: {format_size(files_bytes)}{copies}.\n")


def _find(text: str, listed: _Listed) -> "Removal":
    from outrider.checkpoints.removal import find_removal

    spellings = text.casefold(), f"{text}:{LATEST}".casefold()
    if {model.source for name, model in listed.items() if name.casefold() in spellings} == {"ollama"}:
        raise _refusal(text, listed)  # though hf.co/owner/repo:Q8_0 would also do for a copy in the hub's cache
    name = parse_hub_name(text, None)
    if name and name.revision:
        raise CheckpointError(f"{text} names one version, but rm deletes all. `hf cache rm` deletes one.")
    if name and (removal := find_removal(name)):
        return removal
    raise _refusal(text, listed)


def _files(text: str, listed: _Listed) -> Sequence[Path]:
    if name := find_name(text, listed):
        return listed[name].files
    if not (text and os.path.exists(text)):  # noqa: PTH110 - never raises
        raise _refusal(text, listed)
    path = Path(text)
    return list(path.glob("*")) if path.is_dir() else [path.with_name(part) for part in part_names(path.name)]


def _refusal(text: str, listed: _Listed) -> CheckpointError:
    if (name := find_name(text, listed)) and (owner := _OWNERS.get(listed[name].source)):
        message = f"The files of {name} are {owner}."
    elif text and os.path.exists(text):  # noqa: PTH110
        message = f"{text} is a path, but rm deletes only from the Hugging Face cache."
    else:
        alike = [name for name in sorted(listed) if text.partition(":")[0].casefold() in name.casefold()]
        hint = f"Did you mean {' or '.join(alike[:5])}?" if alike and text else "`outrider list --all` shows what is."
        return CheckpointError(f"{text} is not in the Hugging Face cache. {hint}")
    if packed_bytes := disk_bytes(packed_copies(_files(text, listed))):
        message += f" `outrider rm --packed {text}` deletes Outrider's packed copy ({format_size(packed_bytes)})."
    return CheckpointError(message)


def _delete(packed: list[Path]) -> None:
    for path in packed:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot delete {path}: {error.strerror}.") from None
