"""Parses and checks the header of a safetensors file.

The format is a little-endian 64-bit length, that many bytes of JSON, and then the tensors' data.
"""

import json
import math
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from outrider import host
from outrider.checkpoints.files import LFS_POINTER_FAULT, LFS_POINTER_PREFIX
from outrider.errors import CheckpointError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


@dataclass(frozen=True)
class TensorEntry:
    """A stored tensor's place, type and shape. Offsets are in bytes from the start of the file."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_header(path: Path, descriptor: int) -> list[TensorEntry]:
    """The tensors of an open file. Each lies wholly inside it, apart from all others."""
    file_bytes = os.fstat(descriptor).st_size
    data_start = _find_data_start(path, descriptor, file_bytes)
    try:
        header = json.loads(host.read_at(descriptor, data_start - _LENGTH_BYTES, _LENGTH_BYTES).decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise CheckpointError(f"{path} is damaged: its header is not a JSON object.")
    header.pop("__metadata__", None)

    entries = [_parse_entry(path, name, fields, data_start) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.start, entry.end))
    for before, after in pairwise(entries):
        if after.start < before.end:
            raise CheckpointError(f"{path} is damaged: tensors {before.name!r} and {after.name!r} overlap.")
    for entry in entries:
        if entry.end > file_bytes:
            raise CheckpointError(
                f"{path} is truncated: tensor {entry.name!r} ends at byte {entry.end:,}, but the file has "
                f"{file_bytes:,} bytes. Delete the file and download it again."
            )
    return entries


def _find_data_start(path: Path, descriptor: int, file_bytes: int) -> int:
    opening = host.read_at(descriptor, len(LFS_POINTER_PREFIX), 0)
    if opening == LFS_POINTER_PREFIX.encode():
        raise CheckpointError(f"{path} {LFS_POINTER_FAULT}")
    header_bytes = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is not a safetensors file: it claims a header of {header_bytes:,} bytes.")
    if _LENGTH_BYTES + header_bytes > file_bytes:
        raise CheckpointError(
            f"{path} is truncated: it ends inside its header, after {file_bytes:,} bytes. "
            "Delete the file and download it again."
        )
    return _LENGTH_BYTES + header_bytes


def _parse_entry(path: Path, name: str, fields: Any, data_start: int) -> TensorEntry:
    fault = f"{path} is damaged: tensor {name!r}"
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            pass
        case _:
            raise CheckpointError(f"{fault} needs a dtype, a shape and two data_offsets.")
    if not all(map(_is_count, shape)):
        raise CheckpointError(f"{fault} has the impossible shape {shape}.")
    if not (_is_count(start) and _is_count(end) and start <= end):
        raise CheckpointError(f"{fault} has the impossible offsets {[start, end]}.")
    # A dtype that is unknown here does no harm until someone asks for the tensor.
    if dtype in _ITEM_BYTES and math.prod(shape) * _ITEM_BYTES[dtype] != end - start:
        raise CheckpointError(f"{fault} has {end - start:,} bytes, which does not fit {dtype} of shape {shape}.")
    return TensorEntry(name, path, dtype, tuple(shape), data_start + start, data_start + end)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
