"""One graph as a native program."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Buffer, Bytes, Chunk, Floats
from outrider.backends.native._native import Device, Format, Function, Matrix, Program
from outrider.backends.native.buffers import expert_work_bytes
from outrider.backends.native.fusion import Matmul
from outrider.backends.native.layout import Lowered, NativeLayout
from outrider.backends.native.loading import LoadedWeights, slab_rows
from outrider.backends.native.mapped_weights import MappedWeights
from outrider.circuit import KvCache, LatentCache, RecurrentMatrix, Value, Weight, ops


@dataclass(frozen=True)
class Operands:
    """All the memory that a model's programs point into."""

    layout: NativeLayout
    weights: LoadedWeights
    mapped: MappedWeights | None
    scratch: NDArray[np.uint8]
    kept: Mapping[str, Bytes]  # as in `StateMemory`
    logs: Mapping[str, Bytes]


class NativeExecutable:
    """A lowered graph, bound to its weights, pools and scratch memory."""

    def __init__(self, device: Device, lowered: Lowered, operands: Operands) -> None:
        self.max_rows = lowered.max_rows
        self._lowered, self._operands = lowered, operands
        self._program = Program(device, self.max_rows)
        self._labels: list[str] = []  # of the program's instructions
        for instruction in lowered.instructions:
            if isinstance(instruction, Matmul):
                self._add_matmul(instruction)
            else:
                self._add(instruction)
        self._output = self._rows(lowered.graph.output)
        self._inputs = [self._rows(value) for value in lowered.graph.values if isinstance(value.op, ops.Hidden)]

    def run(self, chunks: Sequence[Chunk], hidden: Sequence[Buffer]) -> Floats:
        rows = 0 if hidden else sum(len(chunk.tokens) for chunk in chunks)
        for part in hidden:
            self._inputs[0][rows : rows + len(part)] = cast(Floats, part)
            rows += len(part)
        self._program.run(chunks, rows)
        return self._output[:rows]

    def take_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call. The first call starts the clock."""
        totals: dict[str, float] = defaultdict(float)
        for label, seconds in zip(self._labels, self._program.take_seconds(), strict=False):
            totals[label] += seconds
        return totals

    def _add_matmul(self, matmul: Matmul) -> None:
        projections = [
            (
                self._staged(matmul.x, p.weight),
                self._staged(matmul.x, p.gate) if p.gate else None,
                self._rows(p.addend) if p.addend else None,
                self._rows(p.out),
            )
            for p in matmul.projections
        ]
        self._program.matmul(self._rows(matmul.x), projections)
        self._labels.append("Matmul")

    def _add(self, value: Value) -> None:
        program, weights, kept, logs = (
            self._program,
            self._operands.weights,
            self._operands.kept,
            self._operands.logs,
        )
        inputs, out = [self._rows(operand) for operand in value.inputs], self._rows(value)
        self._labels += [type(value.op).__name__] * (len(inputs) if isinstance(value.op, ops.Concat) else 1)
        partials = self._operands.scratch[self._operands.layout.partials].view(np.float32)
        match value.op:
            case ops.Embed(table):
                if (mapped := self._operands.mapped) and table in mapped:
                    program.fetch_tokens(slab_rows(table), mapped.slabs(table), partial(mapped.check, [table]))
                program.embed(weights.matrices[table], out)
            case ops.HeadLinear(stack):
                program.head_matmul(
                    inputs[0], self._staged(value.inputs[0], stack), value.width // stack.out_features, out
                )
            case ops.Route(_, sigmoid, normalised, gain):
                program.route(inputs[0], inputs[1] if inputs[1:] else None, out, sigmoid, normalised, gain)
            case ops.Experts() as experts:
                self._add_experts(value, experts)
            case ops.Mix(eps):
                program.mix(inputs[0], inputs[1], inputs[2:], out, eps)
            case ops.Repeat():
                program.repeat(inputs[0], out)
            case ops.Concat():
                for part in inputs:
                    program.pointwise(Function.COPY, part, None, out[:, : part.shape[1]])
                    out = out[:, part.shape[1] :]
            case ops.RmsNorm(eps):
                x, weight = inputs
                program.norm(x, weight, out, weight.shape[1], eps, 1.0)
            case ops.L2Norm(group, eps, gain):
                program.norm(inputs[0], None, out, group, eps / group, gain * group**-0.5)
            case ops.Pointwise() as function:
                program.pointwise(Function[function.name], inputs[0], inputs[1] if inputs[1:] else None, out)
            case ops.BoundedDecay(floor):
                program.pointwise(Function.BOUNDED_DECAY, inputs[0], inputs[1], out, floor)
            case ops.Situ() as situ:
                program.pointwise(Function.SITU, inputs[0], inputs[1], out, *_caps(situ))
            case ops.RopeAngles(frequencies, gain):
                program.rope_angles(frequencies, gain, out)
            case ops.Rope(head_dim):
                program.rope(inputs[0], inputs[1], out, head_dim)
            case ops.StoreKv(cache):
                program.store_kv(
                    inputs[0], inputs[1], kept[cache.name], self._format(cache), cache.heads, cache.head_dim
                )
            case ops.Attend(cache, scale, first_position):
                blocks = kept[cache.name], self._format(cache), cache.heads, cache.head_dim
                program.attention(inputs[0], out, *blocks, scale, first_position, partials)
            case ops.StoreLatent(latents):
                program.store_latent(inputs[0], inputs[1], kept[latents.name], self._format(latents))
            case ops.AttendLatent(latents, scale):
                blocks = kept[latents.name], self._format(latents), latents.latent_dim, latents.shared_dim
                program.latent_attention(inputs[0], inputs[1], out, *blocks, scale, partials)
            case ops.CausalConv(taps, window):
                program.causal_conv(inputs[0], weights.small[taps], out, kept[window.name], logs.get(window.name))
            case ops.DeltaRule(h):
                q, k, v, decay, beta = inputs
                program.delta_rule(
                    q, k, v, decay, beta, out, h.key_dim, kept[h.name], self._format(h), logs.get(h.name)
                )
            case op:
                raise NotImplementedError(f"No native kernel for {op}.")

    def _add_experts(self, value: Value, op: ops.Experts) -> None:
        x, routes = value.inputs
        visits = self.max_rows * routes.width // 2
        hidden, results, order = (
            self._place(place)[: visits * size].reshape(visits, size)
            for place, size in zip(self._lowered.buffers.expert_work[value], expert_work_bytes(op), strict=True)
        )
        assert op.gate.stack_size
        stacks = op.gate, op.up, op.down
        if (mapped := self._operands.mapped) and (wanted := [stack for stack in stacks if stack in mapped]):
            slabs = [mapped.slabs(stack) for stack in wanted]
            self._program.fetch_experts(self._rows(routes), slabs, partial(mapped.check, wanted))
        self._program.experts(
            self._rows(x),
            self._rows(routes),
            [self._staged(x, stack) for stack in stacks],
            op.gate.stack_size,
            *_caps(op.activation),
            hidden.view(np.float32),
            results.view(np.float32),
            order.ravel(),
            self._rows(value),
        )

    def _staged(self, x: Value, weight: Weight) -> tuple[Matrix, NDArray[np.uint8]]:
        return self._operands.weights.matrices[weight], self._place(self._lowered.buffers.staged[x, weight])

    def _format(self, state: KvCache | LatentCache | RecurrentMatrix) -> Format:
        return Format[self._operands.layout.workload.formats[state.storage].name]

    def _rows(self, value: Value) -> Floats:
        if isinstance(value.op, ops.Constant):
            return self._operands.weights.small[value.op.weight]
        if isinstance(value.op, ops.Slice):
            return self._rows(value.inputs[0])[:, value.op.start : value.op.start + value.width]
        if value is self._lowered.graph.output:
            memory = self._operands.scratch[self._lowered.output]
        else:
            memory = self._place(self._lowered.buffers.values[value] if value.width else range(0))
        return memory.view(np.float32).reshape(self.max_rows, memory.size // 4 // self.max_rows)[:, : value.width]

    def _place(self, row_bytes: range) -> NDArray[np.uint8]:
        return self._operands.scratch[row_bytes.start * self.max_rows : row_bytes.stop * self.max_rows]


def _caps(situ: ops.Situ | None) -> tuple[float, float]:
    """To the kernels, 0 is no cap."""
    return (situ.gate_cap, situ.up_cap or 0) if situ else (0, 0)
