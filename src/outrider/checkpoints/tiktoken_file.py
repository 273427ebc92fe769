"""Reads a tiktoken file, which has a token in base64 and its id on each line."""

import binascii
import codecs
from pathlib import Path

from outrider.checkpoints import files
from outrider.checkpoints.vocabulary import byte_alphabet
from outrider.errors import CheckpointError

TIKTOKEN_FILE = "tiktoken.model"


def read_tiktoken_ids(path: Path) -> dict[str, int]:
    """The id of each token, spelled in `byte_alphabet`."""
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
