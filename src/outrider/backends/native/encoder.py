"""An encoder's weights, scratch memory and programs."""

from collections.abc import Callable, Generator, Mapping, Sequence

from outrider.backends import EncoderWorkload, Floats
from outrider.backends.items import item_chunks
from outrider.backends.native._native import Device
from outrider.backends.native.executable import NativeExecutable
from outrider.backends.native.layout import NativeLayout
from outrider.backends.native.loading import view_weights
from outrider.backends.native.packed_weights import load_weights
from outrider.backends.native.program_writer import Operands
from outrider.backends.native.weight_cache import WeightCache
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight
from outrider.host import reserve


class NativeEncoder:
    """Packed weights, and a program for each graph. It takes turns with the other models on its device's threads."""

    def __init__(
        self,
        device: Device,
        threads: int,
        workload: EncoderWorkload,
        store: TensorStore,
        on_loaded: Callable[[int], None],
    ) -> None:
        layout = NativeLayout(workload)
        self._packed = load_weights(WeightCache.from_environment(), layout, store, device, threads, on_loaded)
        weights = view_weights(layout.weights, self._packed.data)
        operands = Operands(layout, weights, None, reserve(layout.scratch_bytes), {}, {})
        self._programs = {name: NativeExecutable(device, lowered, operands) for name, lowered in layout.graphs.items()}

    def run(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Floats:
        return self._fill(graph, sum(lengths), given).run(item_chunks(lengths, tokens), ())

    def run_in_turns(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Generator[None, None, Floats]:
        return self._fill(graph, sum(lengths), given).run_by_layers(item_chunks(lengths, tokens))

    def weight_digest(self, weight: Weight) -> bytes:
        return self._packed.digest(weight)

    def _fill(self, graph: str, rows: int, given: Mapping[str, Floats]) -> NativeExecutable:
        program = self._programs[graph]
        for name, place in program.given.items():
            place[:rows] = given[name]
        return program
