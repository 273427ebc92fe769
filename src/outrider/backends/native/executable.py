"""One graph as a native program."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import cast

from outrider.backends import Buffer, Chunk, Floats
from outrider.backends.native._native import Device, Program
from outrider.backends.native.buffers import carried_into
from outrider.backends.native.layout import Lowered
from outrider.backends.native.program_writer import Operands, ProgramWriter
from outrider.circuit import Value, ops
from outrider.circuit.states import MOST_DRAFT_TOKENS


class NativeExecutable:
    """A lowered graph, bound to its weights, pools and scratch memory."""

    def __init__(self, device: Device, lowered: Lowered, operands: Operands) -> None:
        self.max_rows = lowered.max_rows
        self._program = Program(device, self.max_rows)
        writer = ProgramWriter(self._program, lowered, operands)
        tail = lowered.instructions  # those after the last that writes state
        self._tail_start = 0
        self._layer_ends: list[int] = []  # of an encoder
        for index, instruction in enumerate(lowered.instructions):
            writer.add(instruction)
            if isinstance(instruction, Value) and isinstance(instruction.op, ops.StateWriter):
                tail, self._tail_start = lowered.instructions[index + 1 :], len(writer.labels)
            if isinstance(instruction, Value) and isinstance(instruction.op, ops.ItemAttention):
                self._layer_ends.append(len(writer.labels))
        self._labels = writer.labels
        self._carried = [writer.rows(value) for value in carried_into(tail)]
        self._output = writer.rows(lowered.graph.output)
        self._inputs = [writer.rows(value) for value in lowered.graph.values if isinstance(value.op, ops.Hidden)]
        self.given = {x.op.name: writer.rows(x) for x in lowered.graph.values if isinstance(x.op, ops.Given)}

    def run(self, chunks: Sequence[Chunk], hidden: Sequence[Buffer]) -> Floats:
        rows = 0 if hidden else sum(len(chunk.tokens) for chunk in chunks)
        for part in hidden:
            self._inputs[0][rows : rows + len(part)] = cast("Floats", part)
            rows += len(part)
        self._program.run(chunks, rows)
        return self._output[:rows]

    def run_by_layers(self, chunks: Sequence[Chunk]) -> Generator[None, None, Floats]:
        """As `run` for an encoder, with a pause after each attention."""
        rows, first = sum(len(chunk.tokens) for chunk in chunks), 0
        for end in self._layer_ends:
            self._program.run(chunks, rows, first, end)
            first = end
            yield
        self._program.run(chunks, rows, first)
        return self._output[:rows]

    def run_for_last_rows(self, chunks: Sequence[Chunk], counts: Sequence[int]) -> Floats:
        """As `run`, but of each chunk's rows only the last `count` are good. The others stop once state is written."""
        # More rows than a draft's might need a ring's spill, which is filed under the rows' places.
        if all(len(c.tokens) <= n for c, n in zip(chunks, counts, strict=True)) or max(counts) > 1 + MOST_DRAFT_TOKENS:
            return self.run(chunks, ())
        kept, rows, end = [], list[int](), 0
        for chunk, count in zip(chunks, counts, strict=True):
            tokens, stop = chunk.tokens[-count:], chunk.start + len(chunk.tokens)
            start, positions = stop - len(tokens), None if chunk.positions is None else chunk.positions[-count:]
            kept.append(Chunk(tokens, start, chunk.slot, chunk.blocks, start, stop, (), positions, chunk.bidirectional))
            end += len(chunk.tokens)
            rows += range(end - len(tokens), end)
        self._program.run(chunks, end, end=self._tail_start)
        for value in self._carried:
            value[: len(rows)] = value[rows]
        self._program.run(kept, len(rows), first=self._tail_start)
        self._output[rows] = self._output[: len(rows)].copy()
        return self._output[:end]

    def take_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call. The first call starts the clock."""
        totals: dict[str, float] = defaultdict(float)
        for label, seconds in zip(self._labels, self._program.take_seconds(), strict=False):
            totals[label] += seconds
        return totals
