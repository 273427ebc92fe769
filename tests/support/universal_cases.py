"""The cases whose bits under universal arithmetic are stored: the doctor's, and models that only the tests can open.

`python -m tests.support.universal_cases` stores those that are missing. It changes none that is there.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import pytest

from outrider.doctor.checks import RECORD
from outrider.doctor.kernel_cases import KERNEL_CASES
from outrider.doctor.model_cases import LONG, MODEL_CASES, hash_model, storage_options
from outrider.doctor.random_data import StableGenerator
from tests.support.blocks import BLOCKS, write_blocks


def _blocks(folder, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return hash_model(write_blocks(monkeypatch, folder, BLOCKS, StableGenerator()), LONG, **options)


MODELS = MODEL_CASES | {"blocks": _blocks}
MODELS |= {f"blocks,{each}": partial(_blocks, **storage_options(each)) for each in ("f32,f32,f32", "q4,q8,bf16")}
CASES = {name: lambda _, case=case: case() for name, case in KERNEL_CASES.items()} | MODELS  # each takes a new folder


def main():
    in_checkout = Path(__file__).parents[2] / "src/outrider/doctor" / RECORD.name
    record = json.loads(in_checkout.read_text())
    for name in [name for name in CASES if name not in record]:
        with tempfile.TemporaryDirectory() as folder:
            record[name] = CASES[name](Path(folder))
    lines = [f"  {json.dumps(name)}: {json.dumps(record[name])}" for name in sorted(CASES)]
    in_checkout.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
