"""Small checkpoints with random weights and no tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path

from outrider.backends import Floats
from outrider.doctor.configs import CONFIGS
from outrider.doctor.random_data import Generator, as_generator, draw_weight
from outrider.models import load_circuit


def write_random_model(folder: Path, family: str, seed: int | Generator = 0, **changes: object) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes), encoding="utf-8")
    graphs, rng = load_circuit(folder).graphs.values(), as_generator(seed)
    weights = {name: weight for graph in graphs for weight in graph.weights for name in weight.names}
    _write_safetensors(folder / "model.safetensors", {name: draw_weight(rng, each) for name, each in weights.items()})
    return folder


def _write_safetensors(path: Path, tensors: Mapping[str, Floats]) -> None:
    """The safetensors package comes only with an extra."""
    entries, start = {}, 0
    for name, values in tensors.items():
        entries[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": (start, start + values.nbytes)}
        start += values.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *(values.tobytes() for values in tensors.values())])
