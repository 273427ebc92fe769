"""Checkpoints whose weights are the same on every machine, and with every version of every library.

A file in fixtures/releases/models/ lists a model's tensors. Their values come from SHAKE-128 of their names, through
arithmetic that IEEE 754 defines to the last bit.
"""

import hashlib
import itertools
import json
import math
import shutil

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.releases import FIXTURES, RECORDS

# Loading takes exp of a decay's logarithm, and numpy's last bit depends on the processor. With these values its AVX2
# and AVX-512 code and the C library all give the nearest float.
_LOG_RATES = np.float32([-1.375, -1.75, -1.875, -2, -2.25, -2.625, -2.875, -3, -3.25])
_RATES = np.float32([2, 3, 4, 6, 8, 9, 11, 12, 13]) / 64  # as GGUF stores them; loading takes log, then exp
_TINY_LOG_RATES = bytes.fromhex("274030402040663f"), bytes.fromhex("27402f401b40663f")  # its own, and ones like those

# For each type of block: where its f16 factors lie, and how large a value is before them.
_BLOCKS = {
    "Q8_0": ([0], 74),
    "Q5_0": ([0], 9),
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 9),
    "Q6_K": ([208], 1370),
    "Q5_K": ([0, 2], 660),
    "Q4_K": ([0, 2], 320),
    "Q3_K": ([108], 43),
}


def write_model(root, name):
    """Gives the path of "tiny", of a listed model, or of a listed GGUF file with its types: "gguf-llama:Q8_0+F16"."""
    listed, _, types = name.partition(":")
    path = root / (f"{listed}-{types}.gguf" if types else listed)
    if path.exists():
        return path
    if name == "tiny":
        _copy_tiny(path)
        return path
    listing = json.loads((RECORDS / "models" / f"{listed}.json").read_text())
    tensors = [(tensor, kind, shape) for kind, group in listing["tensors"].items() for tensor, shape in group.items()]
    if types:
        _write_gguf(path, listing["metadata"], tensors, types.split("+"))
    else:
        path.mkdir()
        (path / "config.json").write_text(json.dumps(listing["config"]))
        save_file({tensor: _values(tensor, kind, shape) for tensor, kind, shape in tensors}, path / "model.safetensors")
    return path


def token_ids(count, below=59):
    """A prompt for any of the models. A shorter one is the start of a longer one."""
    return (_bytes("prompt", count) % below).tolist()


def _copy_tiny(folder):
    shutil.copytree(FIXTURES / "qwen35-tiny", folder)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(*_TINY_LOG_RATES))


def _write_gguf(file, metadata, tensors, types):
    """The matrices take the types in turn. One whose rows are not whole blocks stays in f32."""
    writer = gguf.GGUFWriter(file, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    turns = itertools.cycle(gguf.GGMLQuantizationType[name] for name in types)
    for name, kind, shape in tensors:
        stored = next(turns) if kind == "matrix" else None
        if stored is None or shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
            writer.add_tensor(name, _values(name, kind, shape))
        else:
            writer.add_tensor(name, _encoded(name, stored, shape), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _encoded(name, stored, shape):
    if stored.name not in _BLOCKS:
        return gguf.quantize(_values(name, "matrix", shape), stored)  # F32, F16 or BF16
    (offsets, level), (count, size) = _BLOCKS[stored.name], gguf.GGML_QUANT_SIZES[stored]
    blocks = _bytes(name, math.prod(shape) // count * size).reshape(-1, size).copy()
    for offset in offsets:
        factors = _uniform(f"{name} {offset}", (len(blocks), 1), 2 / level / math.sqrt(shape[-1]))
        blocks[:, offset : offset + 2] = factors.astype("<f2").view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def _values(name, kind, shape):
    match kind:
        case "matrix" | "floats":  # GGUF never quantises the latter
            return _uniform(name, shape, 2.5 / math.sqrt(shape[-1]))
        case "large":  # as an embedding, it makes the next token easier for a head to learn
            return _uniform(name, shape, 4)
        case "near 0":
            return _uniform(name, shape, 0.5)
        case "near 1":
            return _uniform(name, shape, 0.5) + np.float32(1)
    choices = {"log rates": _LOG_RATES, "negated rates": -_RATES}[kind]
    return choices[_bytes(name, math.prod(shape)) % len(choices)].reshape(shape)


def _uniform(name, shape, bound):
    integers = _bytes(name, 4 * math.prod(shape)).view("<i4")
    return (integers * (bound / 2**31)).astype(np.float32).reshape(shape)


def _bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)
