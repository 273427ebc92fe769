"""`outrider list`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from outrider.backends.packed_copies import all_packed_copies, packed_copies
from outrider.checkpoints.usage import disk_bytes
from outrider.cli import output
from outrider.loading.card import ModelCard
from outrider.sizes import format_size

if TYPE_CHECKING:
    from outrider.checkpoints.local import LocalModel

_KINDS = {"tools": "chat", "thinking": "reasoning", "vision": "images", "insert": "infill", "embedding": "embeddings"}


class _Listed(NamedTuple):
    """A model's line."""

    model: "LocalModel"
    card: ModelCard | str  # or why Outrider cannot run it
    packed: list[Path]


def list_models(
    shows_all: Annotated[bool, typer.Option("--all", help="Add those that Outrider cannot run, and why.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each model.")] = False,
) -> None:
    """List the models on this machine that Outrider runs, with all that each takes on disk.

    They are in the Hugging Face cache, or in Ollama's or LM Studio's folders.
    """
    from outrider.checkpoints.local import local_models  # huggingface_hub is slow to import
    from outrider.loading.kept_cards import read_cards

    models = local_models()
    with _without_notices():
        cards = read_cards(models)
    found = [_Listed(model, card, packed_copies(model.files)) for model, card in zip(models, cards, strict=True)]
    shown = [each for each in found if shows_all or isinstance(each.card, ModelCard)]
    if as_json:
        for each in shown:
            output.write_json(_as_json(each))
        return
    if shown:
        files = [file for each in shown for file in each.model.files]
        packed = [file for each in shown for file in each.packed]
        total = ("total", "", "", *_sizes(disk_bytes(files), disk_bytes(packed)), "", "", "")
        headers = ("model", "parameters", "stored as", "files", "packed", "from", "modified", "for")
        output.write_table(headers, [*map(_as_row, shown), total], numeric=(1, 3, 4))
    else:
        output.note("There is no model here that Outrider runs. `outrider pull MODEL` downloads one.")
    if hidden := len(found) - len(shown):
        output.note(f"`outrider list --all` also shows {output.count(hidden, 'other')} that it cannot run, and why.")
    if others := set(all_packed_copies()).difference(*(each.packed for each in found)):
        output.note(
            f"{min(others).parent} also has {format_size(disk_bytes(others))} packed from paths, from files that have "
            "gone, or by an older Outrider. It is safe to delete."
        )


@contextmanager
def _without_notices() -> Iterator[None]:
    """What is said on opening a model is for whoever runs it."""
    logger = logging.getLogger("outrider")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _sizes(files_bytes: int, packed_bytes: int) -> tuple[str, str]:
    return format_size(files_bytes), format_size(packed_bytes) if packed_bytes else ""


def _as_row(listed: _Listed) -> tuple[str, ...]:
    model, card, packed = listed
    name = model.name + (f" --revision {model.revision}" if model.revision else "")
    sizes = _sizes(disk_bytes(model.files), disk_bytes(packed))
    if isinstance(card, str):
        return name, "", "", *sizes, model.source, "", f"nothing: {card}"
    kinds = [_KINDS.get(each, each) for each in card.capabilities if each != "completion"] or ["text"]
    modified = time.strftime("%Y-%m-%d", time.localtime(card.modified_at))
    return name, _short(card.num_parameters), card.quantisation, *sizes, model.source, modified, ", ".join(kinds)


def _as_json(listed: _Listed) -> dict[str, Any]:
    model, card, packed = listed
    facts = {"name": model.name, "source": model.source, "path": str(model.path), "revision": model.revision}
    sizes = {"files_bytes": disk_bytes(model.files), "packed_bytes": disk_bytes(packed)}
    if isinstance(card, str):
        return {**facts, **sizes, "error": card}
    keys = "family", "format", "quantisation", "num_parameters", "max_context", "capabilities"
    modified = datetime.fromtimestamp(card.modified_at, UTC).isoformat(timespec="seconds")
    return {**facts, **sizes, **{key: getattr(card, key) for key in keys}, "modified_at": modified}


def _short(count: int) -> str:
    size, unit = next(((size, unit) for size, unit in ((10**9, "B"), (10**6, "M")) if count >= size), (1000, "K"))
    return f"{count / size:.{int(count < 100 * size)}f}{unit}"
