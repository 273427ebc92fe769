"""Reads Kimi's tokenizer: a tiktoken file, with a token in base64 and its id on each line."""

import binascii
import codecs
from pathlib import Path
from typing import Any

from outrider.checkpoints import files
from outrider.checkpoints.vocabulary import Vocabulary, byte_alphabet
from outrider.errors import CheckpointError

TIKTOKEN_FILE = "tiktoken.model"
_NUM_RESERVED = 256  # the ids after the file's, for special tokens


def read_kimi_vocabulary(folder: Path) -> Vocabulary:
    ids = _read_ids(folder / TIKTOKEN_FILE)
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


def _read_ids(path: Path) -> dict[str, int]:
    alphabet = byte_alphabet()
    spelling = "".join(sorted(alphabet, key=alphabet.__getitem__))
    ids = {}
    for number, line in enumerate((files.read_text(path) or "").split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            data = binascii.a2b_base64(token, strict_mode=True)
            ids[codecs.charmap_decode(data, "strict", spelling)[0]] = int(rank)
        except ValueError:
            raise CheckpointError(f"{path} is damaged: line {number} is not a token in base64 and its id.") from None
    if sorted(ids.values()) != list(range(len(ids))) or not ids.keys() >= alphabet.keys():
        raise CheckpointError(f"{path} is damaged: it must have every byte, and each id once, from 0 up.")
    return ids


def _content(token: Any) -> str:
    match token:
        case str(content) | {"content": str(content)} if content:
            return content
    raise ValueError(f"{token!r:.80} is not a token")
