"""One graph as launches on the GPU, and as native programs where it runs on the CPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

from outrider.backends import Buffer, Chunk
from outrider.backends.cuda import instructions, transfer
from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.builder import Builder
from outrider.backends.cuda.placement import Placement
from outrider.backends.cuda.shared_experts import ExpertsCall, SharedExperts, VisitMemory
from outrider.backends.cuda.step import Bucket, StepTables, row_numbers
from outrider.backends.cuda.workspace import Work, Workspace
from outrider.backends.native._native import Device, Program
from outrider.backends.native.buffers import owner_of
from outrider.backends.native.fusion import Instruction, reads, writes
from outrider.backends.native.layout import Lowered
from outrider.backends.native.program_writer import Operands, ProgramWriter
from outrider.circuit import Value, ops

_Part = Callable[[Bucket], list[Work]]


class CpuSide(NamedTuple):
    """All that a model has on the host, if any of it runs there."""

    device: Device
    operands: Operands
    visits: VisitMemory


@dataclass(frozen=True)
class _Call:
    """A call of a `Program`'s method, which an instruction of that name takes too."""

    name: str
    arguments: tuple[Any, ...]
    named: dict[str, Any]

    def __call__(self, builder: Builder) -> None:
        getattr(instructions, self.name)(builder, *self.arguments, **self.named)


class _Recorder:
    """Stands in for a `Program`."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **named: self.calls.append(_Call(name, arguments, named))


class _Step:
    """What the host's parts read of the step that is running."""

    chunks: Sequence[Chunk] = ()
    rows = 0


class CudaExecutable:
    """A lowered graph, bound to its memory. Its input and output are on the GPU."""

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        placement: Placement,
        operands: Operands,
        tables: DeviceArray,
        cpu: CpuSide | None,
    ) -> None:
        self._workspace, self._operands, self.tables, self._cpu = workspace, operands, tables, cpu
        self._lowered = lowered = operands.layout.graphs[name]
        self._resident, self._step = placement.resident, _Step()
        self.max_rows = lowered.max_rows
        inputs = [value for value in lowered.graph.values if isinstance(value.op, ops.Hidden)]
        self.output = _rows(lowered, operands, lowered.graph.output)
        self.inputs = [_rows(lowered, operands, value) for value in inputs]
        self._sides = {value: {False} for value in inputs}  # for each value so far: whether on the CPU, or both
        self._parts: list[_Part] = []
        placed = zip(lowered.instructions, placement.on_cpu[name], strict=True)
        for (is_on_cpu, shared), run in groupby(placed, lambda pair: (pair[1], self._as_shared(*pair))):
            self._add([instruction for instruction, _ in run], is_on_cpu, shared)
        self._bring([lowered.graph.output], to_cpu=False)

    def begin(self, chunks: Sequence[Chunk], hidden: Sequence[Buffer]) -> Bucket:
        """Gives the next run its step and its input."""
        rows = 0
        for part in hidden:
            transfer.copy(self._workspace.driver, cast(DeviceArray, part), self.inputs[0][rows : rows + len(part)])
            rows += len(part)
        self._step.chunks = chunks
        bucket = self._write(chunks)
        self._write_embeddings(chunks)
        return bucket

    def begin_on_rows(self, numbers: Sequence[int]) -> Bucket:
        """As `begin`, for a graph with no state whose input `move_rows` will gather."""
        self._step.chunks = ()
        return self._write(row_numbers(numbers))

    def work(self, bucket: Bucket) -> list[Work]:
        return [each for part in self._parts for each in part(bucket)]

    def _write(self, chunks: Sequence[Chunk]) -> Bucket:
        self._step.rows = rows = sum(len(chunk.tokens) for chunk in chunks)
        if rows > self.max_rows:
            raise ValueError(f"A step takes at most {self.max_rows} rows, not {rows}.")
        bucket = Bucket.holding(rows, len(chunks), self.max_rows)
        StepTables(self.tables, bucket).write(self._workspace.driver, chunks, rows)
        return bucket

    def _write_embeddings(self, chunks: Sequence[Chunk]) -> None:
        """Puts rows' own embeddings where the lookup leaves gaps. No matmul precedes it, so that place is free."""
        end, lookup = 0, self._lowered.graph.first_embedding
        for chunk in chunks:
            for first, embeddings in chunk.embeddings if lookup else ():
                place = _rows(self._lowered, self._operands, cast(Value, lookup))[end + first :][: len(embeddings)]
                transfer.copy(self._workspace.driver, embeddings, place)
            end += len(chunk.tokens)

    def _as_shared(self, instruction: Instruction, is_on_cpu: bool) -> Value | None:
        """The instruction, if it is experts that both sides run."""
        if is_on_cpu or not isinstance(instruction, Value) or not isinstance(instruction.op, ops.Experts):
            return None
        return instruction if instruction.op.up in self._resident else None

    def _add(self, run: list[Instruction], is_on_cpu: bool, shared: Value | None) -> None:
        self._bring((value for instruction in run for value in reads(instruction)), to_cpu=is_on_cpu)
        if shared:
            self._add_shared(shared)
        elif is_on_cpu:
            assert self._cpu
            program, step = Program(self._cpu.device, self.max_rows), self._step
            _write(program, self._lowered, self._cpu.operands, run)
            self._parts.append(lambda _: [lambda: program.run(step.chunks, step.rows)])
        else:
            calls = _record(self._lowered, self._operands, run)
            self._parts.append(partial(self._workspace.launches, self.tables, adders=calls))
        self._sides |= {value: {is_on_cpu} for instruction in run for value in writes(instruction)}

    def _add_shared(self, value: Value) -> None:
        assert self._cpu
        assert isinstance(value.op, ops.Experts)
        self._bring(value.inputs, to_cpu=True)
        [on_gpu], [on_host] = (_record(self._lowered, side, [value]) for side in (self._operands, self._cpu.operands))
        calls, step = (ExpertsCall(*on_gpu.arguments), ExpertsCall(*on_host.arguments)), self._step
        experts = SharedExperts(self._workspace, self._cpu.device, calls, self._resident[value.op.up], self._cpu.visits)
        self._parts += [
            partial(experts.before_sum, self.tables),
            lambda bucket: [lambda: experts.run_on_cpu(bucket, step.rows)],
            partial(experts.sum, self.tables),
        ]

    def _bring(self, values: Iterable[Value], *, to_cpu: bool) -> None:
        """Copies those that only the other side has. Their places are free, as both sides have the same."""
        driver, step = self._workspace.driver, self._step
        for value in map(owner_of, values):
            if not value.width or to_cpu in self._sides.get(value, {to_cpu}):
                continue
            assert self._cpu
            self._sides[value].add(to_cpu)
            pair = [_rows(self._lowered, side, value) for side in (self._operands, self._cpu.operands)]
            source, target = pair if to_cpu else pair[::-1]
            self._parts.append(partial(_copying, transfer.row_copier(driver, source, target), step))


def _copying(copy_rows: Callable[[int], None], step: _Step, _: Bucket) -> list[Work]:
    return [lambda: copy_rows(step.rows)]


def _rows(lowered: Lowered, operands: Operands, value: Value) -> DeviceArray:
    return cast(DeviceArray, ProgramWriter(cast(Program, None), lowered, operands).rows(value))


def _record(lowered: Lowered, operands: Operands, run: list[Instruction]) -> list[_Call]:
    recorder = _Recorder()
    _write(cast(Program, recorder), lowered, operands, run)
    return recorder.calls


def _write(program: Program, lowered: Lowered, operands: Operands, run: list[Instruction]) -> None:
    writer = ProgramWriter(program, lowered, operands)
    for instruction in run:
        writer.add(instruction)
