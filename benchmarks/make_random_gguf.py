"""Write a copy of a GGUF file in a quantised type, with random blocks for its matrices.

Usage: python -m benchmarks.make_random_gguf LLAMA_QUANTIZE SOURCE FILE TYPE
Each tensor gets the type that llama-quantize would give it. The search for the best blocks is left out: it takes many
minutes for a grid type, and changes nothing in the cost of a step.
"""

import re
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from benchmarks import commands
from benchmarks.make_full_size import random_matrix

_DEVIATION = 0.02  # of the benchmark models' weights


def planned_types(quantize: Path, source: Path, file_type: str) -> dict[str, str]:
    """The tensors that change, and their new types."""
    # llama-quantize has MXFP4 only for experts, beside Q8_0.
    arguments = ["--pure", source, "MXFP4_MOE"] if file_type == "MXFP4" else [source, file_type]
    plan = commands.run([quantize, "--dry-run", *arguments])
    lines = re.findall(r"\] (\S+) .*-> .*\((\w+)\)", plan.stdout + plan.stderr)
    return {name: kind.upper() for name, kind in lines}


def main(quantize: Path, source: Path, file: Path, file_type: str) -> None:
    types, reader = planned_types(quantize, source, file_type), gguf.GGUFReader(source)
    rng, out = np.random.default_rng(0), gguf.GGUFWriter(file, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            out.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if kind := types.get(tensor.name):
            shape = tuple(int(size) for size in reversed(tensor.shape))
            blocks = random_matrix(rng, kind, shape, _DEVIATION)
            out.add_tensor(tensor.name, blocks, raw_dtype=GGMLQuantizationType[kind])
        else:
            out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
