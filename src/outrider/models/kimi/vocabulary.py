"""Kimi's tokenizer: a tiktoken file, and the special tokens that Moonshot's code puts after it."""

from pathlib import Path
from typing import Any

from outrider.checkpoints import Vocabulary, files
from outrider.checkpoints.tiktoken_file import TIKTOKEN_FILE, read_tiktoken_ids
from outrider.errors import CheckpointError

_NUM_RESERVED = 256  # the ids after the file's, for special tokens


def read_vocabulary(folder: Path) -> Vocabulary:
    ids = read_tiktoken_ids(folder / TIKTOKEN_FILE)
    config_path = folder / "tokenizer_config.json"
    settings = files.read_json(config_path) or {}
    names = {i: f"<|reserved_token_{i}|>" for i in range(len(ids), len(ids) + _NUM_RESERVED)}
    try:
        listed = {int(i): token for i, token in (settings.get("added_tokens_decoder") or {}).items()}
        names |= {i: _content(token) for i, token in listed.items() if i in names}
        added = {name: bool(listed.get(i, {}).get("special", True)) for i, name in names.items()}
        eos = _content(settings.get("eos_token") or "[EOS]")
    except (AttributeError, ValueError) as error:
        raise CheckpointError(f"The added or special tokens in {config_path} are damaged: {error}.") from None
    if stray := sorted(listed.keys() - names.keys()):
        raise CheckpointError(
            f"{config_path} names token {stray[0]}, but {TIKTOKEN_FILE} has {len(ids):,} tokens, and the "
            f"{_NUM_RESERVED} special ones must follow those. One of the two files is damaged or incomplete."
        )
    ids |= {name: i for i, name in names.items()}
    if eos not in ids:
        raise CheckpointError(f"{config_path} is missing or incomplete: no added_tokens_decoder has {eos!r:.80}.")
    return Vocabulary(ids, added, "kimi-k2", eos_id=ids[eos])


def _content(token: Any) -> str:
    match token:
        case str(content) | {"content": str(content)} if content:
            return content
    raise ValueError(f"{token!r:.80} is not a token")
