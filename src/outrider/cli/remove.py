"""`outrider rm`. huggingface_hub is slow to import, so that waits until it runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.backends.packed_copies import packed_copies
from outrider.checkpoints.hub_name import parse_hub_name
from outrider.checkpoints.local_names import find_name
from outrider.checkpoints.usage import disk_bytes
from outrider.cli import output
from outrider.errors import CheckpointError
from outrider.sizes import format_size

if TYPE_CHECKING:
    from outrider.checkpoints.removal import Removal

_OWNERS = {"ollama": "Ollama's: delete them with `ollama rm`", "lm-studio": "LM Studio's: delete them there"}


def remove(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="A name from `outrider list`.")],
) -> None:
    """Delete a model from the Hugging Face cache, with its packed copies.

    With a tag, as in owner/repo:Q4_K_M, the repo's other GGUF files stay. Ollama's and LM Studio's files always do.
    """
    if absent := [text for text in models if _find(text) is None]:
        raise _refusal(absent[0])
    for text in models:
        if removal := _find(text):  # again: it may now be the repo's last, or have gone under another name
            files = removal.files
            packed = packed_copies(files)
            files_bytes, packed_bytes = disk_bytes(files), disk_bytes(packed)
            _delete(packed)
            removal.execute()
            copies = f", and {format_size(packed_bytes)} packed" * bool(packed)
            output.write(f"Deleted {removal.name}: {format_size(files_bytes)}{copies}.\n")


def _find(text: str) -> "Removal | None":
    from outrider.checkpoints.removal import find_removal

    name = parse_hub_name(text, None)
    if name and name.revision:
        raise CheckpointError(f"{text} names one version, but rm deletes all. `hf cache rm` deletes one.")
    return find_removal(name) if name else None


def _refusal(text: str) -> CheckpointError:
    """Of another program's model, the packed copies are ours, and so those do go."""
    from outrider.checkpoints.local import local_models

    models = {model.name: model for model in reversed(local_models())}
    if (name := find_name(text, models)) and (owner := _OWNERS.get(models[name].source)):
        packed = packed_copies(models[name].files)
        freed = f" Only Outrider's packed copy was deleted ({format_size(disk_bytes(packed))})." * bool(packed)
        _delete(packed)
        return CheckpointError(f"The files of {name} are {owner}.{freed}")
    if os.path.lexists(text):
        return CheckpointError(f"{text} is a path, but rm deletes only from the Hugging Face cache.")
    alike = [name for name in sorted(models) if text.partition(":")[0].casefold() in name.casefold()]
    hint = f"Did you mean {' or '.join(alike[:5])}?" if alike and text else "`outrider list --all` shows what is."
    return CheckpointError(f"{text} is not in the Hugging Face cache. {hint}")


def _delete(packed: list[Path]) -> None:
    for path in packed:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot delete {path}: {error.strerror}.") from None
