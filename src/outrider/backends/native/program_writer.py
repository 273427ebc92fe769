"""Turns a lowered graph's instructions into calls of a program, with the arrays that each reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from outrider.backends import BLOCK_TOKENS, Bytes, Floats
from outrider.backends.native._native import Format, Function, Matrix, Program
from outrider.backends.native.buffers import expert_work_bytes
from outrider.backends.native.formulas import formula_of
from outrider.backends.native.fusion import Instruction, Matmul
from outrider.backends.native.layout import Lowered, NativeLayout
from outrider.backends.native.loading import LoadedWeights, slab_rows
from outrider.backends.native.mapped_weights import MappedWeights
from outrider.circuit import KvRing, State, Value, Weight, ops


@dataclass(frozen=True)
class Operands:
    """All the memory that a model's programs point into."""

    layout: NativeLayout
    weights: LoadedWeights
    mapped: MappedWeights | None
    scratch: NDArray[np.uint8]
    kept: Mapping[str, Bytes]  # as in `StateMemory`
    logs: Mapping[str, Bytes]


class ProgramWriter:
    """Adds instructions to a program. It only takes views of the operands, so those may also be a GPU's."""

    def __init__(self, program: Program, lowered: Lowered, operands: Operands, hidden: Floats | None = None) -> None:
        """With `hidden`, the graph reads its hidden states from there, and not from a buffer of its own."""
        self.labels: list[str] = []  # of the program's instructions
        self._program, self._lowered, self._operands, self._hidden = program, lowered, operands, hidden
        self._max_rows = lowered.max_rows

    def add(self, instruction: Instruction) -> None:
        if isinstance(instruction, Matmul):
            self._add_matmul(instruction)
        elif not isinstance(instruction.op, ops.ReadKv):
            self._add(instruction)

    def _add_matmul(self, matmul: Matmul) -> None:
        projections = [
            (
                self._staged(matmul.x, p.weight),
                self._staged(matmul.x, p.gate) if p.gate else None,
                self.rows(p.addend) if p.addend else None,
                self.rows(p.out),
            )
            for p in matmul.projections
        ]
        self._program.matmul(self.rows(matmul.x), projections, *map(formula_of, matmul.gatings))
        self.labels.append("Matmul")

    def _add(self, value: Value) -> None:
        inputs, out = [self.rows(operand) for operand in value.inputs], self.rows(value)
        self.labels += [type(value.op).__name__] * (len(inputs) if isinstance(value.op, ops.Concat) else 1)
        states = [setting for setting in vars(value.op).values() if isinstance(setting, State)]
        if states:
            self._add_stateful(value, states[0], inputs, out)
        else:
            self._add_stateless(value, inputs, out)

    def _add_stateless(self, value: Value, inputs: list[Floats], out: Floats) -> None:
        program, matrices, mapped = self._program, self._operands.weights.matrices, self._operands.mapped
        match value.op:
            case ops.Embed(table):
                if mapped and table in mapped:
                    program.fetch_tokens(slab_rows(table), mapped.slabs(table), partial(mapped.check, [table]))
                program.embed(matrices[table], out, value is self._lowered.graph.first_embedding)
            case ops.LookUp(table):
                program.look_up(self._table(table), inputs[0], out)
            case ops.Token(origin):
                program.tokens(origin, out)
            case ops.NgramEmbed(table, multipliers, sizes, end_token):
                fetch = None
                if mapped and table in mapped:
                    fetch = slab_rows(table), mapped.slabs(table), partial(mapped.check, [table])
                program.ngram_embed(matrices[table], inputs[0], out, end_token, multipliers, sizes, fetch)
            case ops.HeadLinear(stack):
                program.head_matmul(
                    inputs[0], self._staged(value.inputs[0], stack), value.width // stack.out_features, out
                )
            case ops.Route(_, sigmoid, normalised, gain, groups, chosen_groups, eps, is_scaled):
                scales = inputs.pop() if is_scaled else None
                settings = sigmoid, normalised, gain, eps, groups, chosen_groups
                program.route(inputs[0], _optional(inputs, 1), out, *settings, scales)
            case ops.Experts() as experts:
                self._add_experts(value, experts)
            case ops.Mix(eps):
                program.mix(inputs[0], inputs[1], inputs[2:], out, eps)
            case ops.Blend(scale):
                program.mix(None, inputs[0], inputs[1:], out, scale=scale)
            case ops.Repeat():
                program.repeat(inputs[0], out)
            case ops.ScaleGroups():
                program.repeat(inputs[1], out, inputs[0])
            case ops.SumGroups():
                program.group_sum(inputs[0], out)
            case ops.Concat():
                for part in inputs:
                    program.pointwise(Function.COPY, part, None, out[:, : part.shape[1]])
                    out = out[:, part.shape[1] :]
            case ops.RmsNorm(eps, own_group):
                x, weight = inputs
                program.norm(x, weight, out, own_group or weight.shape[1], eps, 1.0)
            case ops.LayerNorm(eps):
                program.layer_norm(inputs[0], inputs[1], _optional(inputs, 2), out, eps)
            case ops.PlainGelu(exact):
                program.pointwise(Function.EXACT_GELU if exact else Function.GELU, inputs[0], None, out)
            case ops.Clamp():
                program.clamp(inputs[0], inputs[1], inputs[2], out)
            case ops.ItemAttention(head_dim, scale):
                packed = self._place(self._lowered.buffers.packed_keys[value]).view(np.float32)
                may_round = self._operands.layout.workload.weights not in ("f32", "bf16")
                program.item_attention(inputs[0], inputs[1], inputs[2], out, head_dim, scale, may_round, packed)
            case ops.L2Norm(group, eps, gain):
                program.norm(inputs[0], None, out, group, eps / group, gain * group**-0.5)
            case ops.L2Clip(group, eps, threshold):
                program.norm(inputs[0], None, out, group, eps, threshold, clips=True)
            case ops.PositionGain(beta, period, stepped):
                program.position_gain(beta, period, stepped, out)
            case ops.RopeAngles(frequencies, gain, shift, axes):
                program.rope_angles(frequencies, gain, out, shift, axes)
            case ops.Angles(frequencies, axes):
                program.rope_angles(frequencies, 1.0, out, 0, axes, inputs[0])
            case ops.Rope(head_dim):
                program.rope(inputs[0], inputs[1], out, head_dim)
            case op:
                function, first, second = formula_of(op)
                program.pointwise(function, inputs[0], _optional(inputs, 1), out, first, second)

    def _add_stateful(self, value: Value, state: State, inputs: list[Floats], out: Floats) -> None:
        program, operands = self._program, self._operands
        entries, log = operands.kept[state.name], operands.logs.get(state.name)
        kept = entries, Format[state.dtype(operands.layout.workload.formats).name]
        partials = operands.scratch[operands.layout.partials].view(np.float32)
        match value.op:
            case ops.StoreKv(cache, window):
                program.store_kv(
                    inputs[0], inputs[1], *kept, cache.heads, cache.head_dim, window or 0, self._ring(value)
                )
            case ops.ChooseKeys(group=group):
                program.choose_keys(inputs[0], inputs[1], out, *kept, group)
            case ops.Attend(cache, scale, first_position, window, _, distances, chosen_group) as op:
                sinks, relative, chosen = op.extras(inputs)
                program.attention(
                    inputs[0],
                    out,
                    *kept,
                    cache.heads,
                    cache.head_dim,
                    scale,
                    first_position,
                    partials,
                    window or 0,
                    self._ring(value.inputs[1]),
                    sinks,
                    (relative, self._table(distances)) if distances and relative is not None else None,
                    (chosen, chosen_group) if chosen_group and chosen is not None else None,
                    op.is_bidirectional,
                )
            case ops.StoreLatent():
                program.store_latent(inputs[0], inputs[1], *kept)
            case ops.AttendLatent(latents, scale, first_position):
                sizes = latents.latent_dim, latents.shared_dim
                program.latent_attention(inputs[0], inputs[1], out, *kept, *sizes, scale, partials, first_position)
            case ops.CausalConv(taps, _, silu, dilation):
                weights = operands.weights.small[taps]
                program.causal_conv(inputs[0], weights, out, entries, log, _optional(inputs, 1), silu, dilation)
            case ops.Earlier():
                program.earlier(inputs[0], out, entries, log)
            case ops.DeltaRule(h) | ops.Scan(h):
                q, k, v, decay, beta = inputs[:5]
                program.delta_rule(q, k, v, decay, beta, out, h.key_dim, *kept, log, _optional(inputs, 5))
            case other:
                raise NotImplementedError(f"No native kernel for {other}.")

    def _add_experts(self, value: Value, op: ops.Experts) -> None:
        x, routes, *biases = value.inputs
        visits = self._max_rows * routes.width // 2
        hidden, results, order = (
            self._place(place)[: visits * size].reshape(visits, size)
            for place, size in zip(self._lowered.buffers.expert_work[value], expert_work_bytes(op), strict=True)
        )
        assert op.up.stack_size
        stacks = op.stacks
        if (mapped := self._operands.mapped) and (wanted := [stack for stack in stacks if stack in mapped]):
            slabs = [mapped.slabs(stack) for stack in wanted]
            self._program.fetch_experts(self.rows(routes), slabs, partial(mapped.check, wanted))
        self._program.experts(
            self.rows(x),
            self.rows(routes),
            [self._staged(x, stack) for stack in stacks],
            op.up.stack_size,
            formula_of(op.activation or ops.Pointwise.SILU_GATE),
            hidden.view(np.float32),
            results.view(np.float32),
            order.ravel(),
            self.rows(value),
            [self.rows(bias).reshape(op.up.stack_size, -1) for bias in biases] or None,
        )

    def _staged(self, x: Value, weight: Weight) -> tuple[Matrix, NDArray[np.uint8]]:
        return self._operands.weights.matrices[weight], self._place(self._lowered.buffers.staged[x, weight])

    def _table(self, weight: Weight) -> Floats:
        return self._operands.weights.small[weight].reshape(weight.num_rows, -1)

    def _ring(self, stored: Value) -> tuple[int, Bytes] | None:
        """The blocks of a ring, and its spill."""
        assert isinstance(stored.op, ops.StoreKv | ops.ReadKv)
        cache = stored.op.cache
        return (cache.capacity // BLOCK_TOKENS, self.memory(stored)) if isinstance(cache, KvRing) else None

    def rows(self, value: Value) -> Floats:
        if isinstance(value.op, ops.Hidden) and self._hidden is not None:
            return self._hidden[:, : value.width]
        if isinstance(value.op, ops.Constant):
            return self._operands.weights.small[value.op.weight]
        if isinstance(value.op, ops.Slice):
            return self.rows(value.inputs[0])[:, value.op.start : value.op.start + value.width]
        memory = self.memory(value)
        return memory.view(np.float32).reshape(self._max_rows, memory.size // 4 // self._max_rows)[:, : value.width]

    def memory(self, value: Value) -> Bytes:
        if value is self._lowered.graph.output:
            return self._operands.scratch[self._lowered.output]
        return self._place(self._lowered.buffers.values.get(value, range(0)))

    def _place(self, row_bytes: range) -> NDArray[np.uint8]:
        return self._operands.scratch[row_bytes.start * self._max_rows : row_bytes.stop * self._max_rows]


def _optional(inputs: Sequence[Floats], index: int) -> Floats | None:
    return inputs[index] if index < len(inputs) else None
