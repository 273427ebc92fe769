"""Keeps the cards of this machine's models in the start-up cache's folder, as reading a GGUF header takes a while."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from outrider.backends.packed_copies import cache_folder
from outrider.checkpoints.local import LocalModel
from outrider.checkpoints.usage import files_digest
from outrider.errors import OutriderError
from outrider.loading.card import ModelCard, read_card
from outrider.models import open_local

_FILE = "cards-v1.json"
_CARDS = TypeAdapter(dict[str, ModelCard])


def read_cards(models: Sequence[LocalModel]) -> list[ModelCard | str]:
    """Each one's card, or why Outrider cannot run it. A kept card serves until its files, or Outrider's own, change."""
    folder, code = cache_folder(), files_digest(sorted(Path(__file__).parents[1].rglob("*.py")))
    kept: dict[str, ModelCard] = {}
    with suppress(OSError, ValidationError):
        kept = _CARDS.validate_json((folder / _FILE).read_bytes()) if folder else {}
    keys = [f"{code} {files_digest(sorted(model.files))} {model.name!a}" for model in models]
    cards = [kept.get(key) or _card_or_fault(model) for key, model in zip(keys, models, strict=True)]
    found = {key: card for key, card in zip(keys, cards, strict=True) if isinstance(card, ModelCard)}
    if folder and found != kept:
        _write(folder, _CARDS.dump_json(found))
    return cards


def _card_or_fault(model: LocalModel) -> ModelCard | str:
    try:
        return read_card(open_local(model))
    except (OutriderError, OSError) as error:
        return str(error)


def _write(folder: Path, data: bytes) -> None:
    """Whole or not at all. Without it, a list is only slower."""
    staged = folder / f"{_FILE}.{uuid.uuid4().hex}"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            staged.write_bytes(data)
            staged.replace(folder / _FILE)
        finally:
            staged.unlink(missing_ok=True)
