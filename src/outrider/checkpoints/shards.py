"""Says which files hold a checkpoint's weights."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from outrider.checkpoints.files import read_json
from outrider.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    """The weight files, relative to the folder; empty if it names none. An index may name files that are absent."""
    if (folder / SINGLE_FILE).exists():  # wins over an index, as in transformers
        return [SINGLE_FILE]
    path = folder / INDEX_FILE
    index = read_json(path)
    if index is None:
        return []
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map that lists the tensors and their files.")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not stays_inside(name):
            raise CheckpointError(f"{path} puts tensor {tensor!r} in {name!r}, which is not a file inside the folder.")
    return sorted(set(weight_map.values()))


def stays_inside(name: str) -> bool:
    """Whether a file name stays in its folder. Links are not followed: those of the Hub's cache do leave it."""
    path = PureWindowsPath(name)  # knows both separators, and drives
    return bool(path.parts) and name.isprintable() and not path.anchor and ".." not in path.parts


def no_weights_error(model: str, filenames: Collection[str]) -> CheckpointError:
    """Explains a model that has neither a single weight file nor an index, from the files that it does have."""
    suffixes = {Path(name).suffix.lower() for name in filenames if "/" not in name}
    if ".safetensors" in suffixes:
        return CheckpointError(f"{model} has safetensors files, but neither {SINGLE_FILE} nor {INDEX_FILE}.")
    if suffixes & {".bin", ".pt", ".pth"}:
        return CheckpointError(
            f"{model} has only pickled PyTorch weights (.bin, .pt or .pth), which are not supported. "
            "Load the model with transformers and call save_pretrained to write it as safetensors."
        )
    return CheckpointError(f"{model} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE} is there.")
