"""The folder of a trained MTP head. docs/training.md describes its format."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_hexdigest

from outrider.backends.sources import read_small
from outrider.checkpoints import TensorStore
from outrider.checkpoints.files import read_json
from outrider.checkpoints.lora.store import MergedStore
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.checkpoints.store import Floats, Indices
from outrider.circuit import Circuit, ops
from outrider.errors import CheckpointError
from outrider.models.config import Config
from outrider.models.layers.gated_attention import GatedAttention
from outrider.models.layers.induction_head import InductionShape
from outrider.models.layers.mtp import HeadShape, head_weights, is_of_head

CONFIG_FILE, WEIGHTS_FILE, WORK_FOLDER = "head.json", "head.safetensors", "unfinished"
_FORMAT = "outrider-draft-head"
_VERSIONS = {HeadShape: 1, InductionShape: 2}
_PROBE_ROWS, _PROBE_COLUMNS = 8, 32
# How far the same model's probes may lie apart: by rounding to bf16, and by quantising to 2 bits.
_NORM_TOLERANCE, _EMBEDDING_TOLERANCE = 0.004, 0.45


@dataclass(frozen=True)
class Target:
    """The model that a head is for. A few of its weights identify it, whatever its name or its file's format."""

    name: str
    width: int
    vocab_size: int
    norm_probe: tuple[float, ...]
    embedding_probe: tuple[float, ...]

    @classmethod
    def of(cls, name: str, circuit: Circuit, store: TensorStore) -> "Target":
        store = store.base if isinstance(store, MergedStore) else store  # a head is trained without adapters
        last_norm = next(value for value in reversed(circuit.forward.values) if isinstance(value.op, ops.RmsNorm))
        scale, table = last_norm.inputs[1].op, circuit.embedding
        assert isinstance(scale, ops.Constant)
        for weight in (scale.weight, table):
            store.check(weight.name, weight.shape)
        # Rows from the first half: later ones may be padding, which was never trained.
        rows = np.linspace(0, circuit.vocab_size // 2, _PROBE_ROWS + 1).astype(int)[1:].tolist()
        embedding = np.hstack([store.read(table.name, range(row, row + 1))[0, :_PROBE_COLUMNS] for row in rows])
        norm = read_small(store, scale.weight)[: _PROBE_ROWS * _PROBE_COLUMNS]
        return cls(name, circuit.width, circuit.vocab_size, _rounded(norm), _rounded(embedding))

    @classmethod
    def parse(cls, config: Config) -> "Target":
        sizes = config.count("width"), config.count("vocab_size")
        return cls(config.text("name"), *sizes, config.numbers("norm_probe"), config.numbers("embedding_probe"))

    def is_same(self, other: "Target") -> bool:
        return (
            (self.width, self.vocab_size) == (other.width, other.vocab_size)
            and _is_near(self.norm_probe, other.norm_probe, _NORM_TOLERANCE)
            and _is_near(self.embedding_probe, other.embedding_probe, _EMBEDDING_TOLERANCE)
        )


@dataclass(frozen=True)
class TrainedHead:
    """A trained head's description, as its folder gives it."""

    folder: Path
    target: Target
    shape: HeadShape | InductionShape
    vocabulary: tuple[int, ...]  # the commonest first
    checksum: str  # of the weights' file

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "TrainedHead":
        """Reads the description, and no weights."""
        folder = Path(os.path.expanduser(path))  # noqa: PTH111, as Path raises for an unknown user
        values = read_json(folder / CONFIG_FILE)
        if values is None:
            raise _no_head(folder)
        config = Config(values, str(folder), CONFIG_FILE)
        config.text("format", among=(_FORMAT,))
        if (version := config.count("version")) > max(_VERSIONS.values()):
            raise CheckpointError(f"The head {folder} has format {version}, from a later release. Upgrade Outrider.")
        target = Target.parse(config.section("target"))
        vocabulary = config.get("vocabulary")
        if not vocabulary or len(config.indices("vocabulary", range(target.vocab_size))) != len(vocabulary):
            raise config.bad("vocabulary", "a list of distinct token ids")
        shape = (_parse_shape if version == 1 else _parse_induction_shape)(config.section("shape"))
        return cls(folder, target, shape, tuple(vocabulary), config.text("checksum"))

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": _VERSIONS[type(self.shape)],
            "target": asdict(self.target),
            "shape": asdict(self.shape),
            "checksum": self.checksum,
            "vocabulary": self.vocabulary,
        }

    def attach(self, name: str, circuit: Circuit) -> Circuit:
        """The named model's circuit with this head, if their sizes agree."""
        target = self.target
        if (target.width, target.vocab_size) != (circuit.width, circuit.vocab_size):
            raise CheckpointError(
                f"The head {self.folder} was trained for another model: {target.name} has a width of {target.width:,} "
                f"and {target.vocab_size:,} tokens, but {name} has {circuit.width:,} and {circuit.vocab_size:,}."
            )
        return self.shape.attach(circuit, self.vocabulary)

    def check_target(self, model: Target) -> None:
        if not self.target.is_same(model):
            raise CheckpointError(
                f"The head {self.folder} was trained for another model: {self.target.name} has the shape of "
                f"{model.name}, but other weights. `outrider train-head --start-from` can adapt it."
            )

    def open_tensors(self, circuit: Circuit) -> TensorStore:
        """Opens the head's tensors, for a `circuit` from `attach`. The caller closes the store."""
        path = self.folder / WEIGHTS_FILE
        try:
            digest = xxh3_128()
            with path.open("rb") as file:
                while piece := file.read(1 << 22):
                    digest.update(piece)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        if digest.hexdigest() != self.checksum:
            raise CheckpointError(f"{path} is damaged: it does not have the checksum in {CONFIG_FILE}. Copy it again.")
        store = SafetensorsStore(self.folder, files=[WEIGHTS_FILE])
        try:
            for weight in head_weights(circuit):
                store.check(weight.name, weight.shape)
        except CheckpointError as error:
            store.close()
            raise CheckpointError(str(error).replace("config.json", CONFIG_FILE)) from None
        return store


class StoreWithHead(TensorStore):
    """A model's tensors, with another head's in place of its own head's. It closes neither store."""

    def __init__(self, model: TensorStore, head: TensorStore) -> None:
        super().__init__(())
        self._model, self._head = model, head

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._holder(name)

    def identity(self) -> str:
        return xxh3_128_hexdigest(f"{self._model.identity()} {self._head.identity()}".encode())

    def origin(self) -> str:
        return self._model.origin()

    @property
    def names(self) -> Collection[str]:
        return [*(name for name in self._model.names if not is_of_head(name)), *self._head.names]

    def check(self, name: str, shape: Sequence[int]) -> None:
        self._holder(name).check(name, shape)

    def read(self, name: str, rows: range | None = None) -> Floats:
        return self._holder(name).read(name, rows)

    def read_negative_exp(self, name: str, rows: range) -> Floats:
        return self._holder(name).read_negative_exp(name, rows)

    def block_type(self, name: str) -> str | None:
        return self._holder(name).block_type(name)

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        return self._holder(name).read_blocks(name, rows)

    def column_order(self, name: str) -> Indices | None:
        return self._holder(name).column_order(name)

    def _holder(self, name: str) -> TensorStore:
        return self._head if is_of_head(name) else self._model


def _parse_shape(config: Config) -> HeadShape:
    section = config.section("attention")
    heads, head_dim = section.count("heads", most=4096), section.count("head_dim", most=4096)
    attention = GatedAttention(
        heads, section.divisor("kv_heads", heads), head_dim, section.number("eps"), section.flag("bias", False)
    )
    return HeadShape(attention, _frequencies(config, head_dim), config.number("rope_gain"), config.count("mlp_width"))


def _parse_induction_shape(config: Config) -> InductionShape:
    heads, head_dim = config.count("heads", most=4096), config.count("head_dim", most=4096)
    return InductionShape(heads, head_dim, _frequencies(config, head_dim), config.count("mlp_width"))


def _frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    frequencies = config.numbers("rope_frequencies")
    if 2 * len(frequencies) > head_dim:
        raise config.bad("rope_frequencies", "no longer than half of head_dim")
    return frequencies


def _no_head(folder: Path) -> CheckpointError:
    if not os.path.isdir(folder):  # noqa: PTH112, as Path raises for a name that is too long
        return CheckpointError(f"There is no folder {folder}. A draft head is one that `outrider train-head` wrote.")
    if (folder / WORK_FOLDER).is_dir():
        return CheckpointError(f"The training of {folder} is unfinished. Run its `outrider train-head` again.")
    return CheckpointError(f"{folder} has no {CONFIG_FILE}, so it is not a head that `outrider train-head` wrote.")


def _rounded(values: Floats) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in np.nan_to_num(values))


def _is_near(a: Sequence[float], b: Sequence[float], tolerance: float) -> bool:
    return len(a) == len(b) and math.dist(a, b) <= tolerance * math.hypot(*a)
