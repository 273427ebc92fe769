"""One graph, interpreted value by value."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.backends import Buffer, Chunk
from outrider.backends.torch import recurrence
from outrider.backends.torch.attention import (
    Scoring,
    attend,
    attend_in_items,
    choose_keys,
    open_pages,
    window_positions,
)
from outrider.backends.torch.batch import Group, TensorBatch, make_batch
from outrider.backends.torch.functions import compute, cos_sin
from outrider.backends.torch.memory import allocating, as_tensor
from outrider.circuit import Graph, KvRing, Value, Weight, ops


@dataclass(frozen=True)
class Operands:
    """All that a model's executables share."""

    device: torch.device
    weights: Mapping[Weight, Tensor]
    kept: Mapping[str, list[Tensor]]  # each state's arrays, by its name
    logs: Mapping[str, Tensor]
    halted: threading.Event
    group_keys: int


class TorchExecutable:
    """A graph's interpreter."""

    def __init__(self, graph: Graph, max_rows: int, operands: Operands) -> None:
        self.max_rows = max_rows
        self._graph, self._operands = graph, operands
        self._last_users = {operand: value for value in graph.values for operand in value.inputs}
        caches = [state for state in graph.states if state.is_paged or isinstance(state, KvRing)]
        self._pages = {cache: open_pages(operands.kept[cache.name]) for cache in caches}
        # By a ring's `StoreKv`, while that is live, and by group: the K and V that the group's rows see.
        self._windows: dict[Value, dict[Group, list[Tensor]]] = {}

    def run(
        self, chunks: Sequence[Chunk], hidden: Sequence[Buffer], given: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        results: dict[Value, Tensor] = {}
        with torch.no_grad(), allocating(self._operands.device):
            batch = make_batch(chunks, self._operands.device, self._operands.group_keys)
            for value in self._graph.values:
                if self._operands.halted.is_set():
                    raise RuntimeError("The device has been halted.")
                if given and isinstance(value.op, ops.Given):
                    results[value] = given[value.op.name]
                elif isinstance(value.op, ops.Hidden):
                    results[value] = torch.cat([as_tensor(part) for part in hidden])
                else:
                    results[value] = self._compute(value, [results[operand] for operand in value.inputs], batch)
                for operand in set(value.inputs):
                    if self._last_users[operand] is value:
                        del results[operand]
                        self._windows.pop(operand, None)
            return results[self._graph.output]

    def _compute(self, value: Value, inputs: list[Tensor], batch: TensorBatch) -> Tensor:
        # A chunk of no rows only commits its slot.
        with_rows = [group for group in batch.groups if group.rows.numel()]
        match value.op:
            case ops.StoreKv(KvRing() as ring):
                pairs = list(zip(self._pages[ring], inputs, strict=True))
                self._windows[value] = {
                    group: [pages.slide(group, x[group.rows], ring.window) for pages, x in pairs] for group in with_rows
                }
                return inputs[0][:, :0]
            case ops.ReadKv(cache):
                if isinstance(cache, KvRing):
                    self._windows[value] = {
                        group: [pages.window(group, cache.window) for pages in self._pages[cache]]
                        for group in with_rows
                    }
                return torch.empty(len(batch.tokens), 0, device=self._operands.device)
            case ops.StoreKv(cache) | ops.StoreLatent(cache):
                for pages, x in zip(self._pages[cache], inputs, strict=True):
                    pages.write(batch, x)
                return inputs[0][:, :0]
            case ops.ChooseKeys(keys):
                self._pages[keys][0].write(batch, inputs[1])
                mix, groups = self._attend, with_rows
            case ops.Attend() | ops.AttendLatent() | ops.ItemAttention():
                mix, groups = self._attend, with_rows
            case ops.CausalConv() | ops.Earlier() | ops.DeltaRule() | ops.Scan():
                mix, groups = self._recur, batch.groups
            case ops.RopeAngles(frequencies, gain, shift, axes):
                return gain * cos_sin(batch.rope_positions + shift, frequencies, axes)
            case _:
                out = compute(value, inputs, self._operands.weights, batch.tokens, batch.positions)
                for first, rows in batch.embeddings if value is self._graph.first_embedding else ():
                    out[first : first + len(rows)] = rows
                return out
        out = inputs[0].new_empty(len(batch.tokens), value.width)
        for group in groups:
            out[group.rows] = mix(value, [x.expand(len(out), -1)[group.rows] for x in inputs], group)
        return out

    def _attend(self, value: Value, inputs: list[Tensor], group: Group) -> Tensor:
        match value.op:
            case ops.Attend(cache, scale, first_position, window, _, distances, chosen_group) as op:
                table = self._operands.weights[distances] if distances else None
                how = Scoring(
                    scale, first_position, window, *op.extras(inputs), table, chosen_group, op.is_bidirectional
                )
                if isinstance(cache, KvRing):
                    k, v = self._windows[value.inputs[1]][group]
                    return attend(inputs[0], k, v, group, how, window_positions(group, cache.window))
                k, v = (pages.read(group) for pages in self._pages[cache])
                return attend(inputs[0], k, v, group, how)
            case ops.ItemAttention() as within:
                return attend_in_items(within, inputs)
            case ops.AttendLatent(latents, scale, first_position):
                latent, shared = (pages.read(group) for pages in self._pages[latents])
                halves = (
                    inputs[0].unflatten(2, (-1, latents.latent_dim)),
                    inputs[1].unflatten(2, (-1, latents.shared_dim)),
                )
                q, k = torch.cat(halves, -1).flatten(2), torch.cat([latent, shared], -1)
                return attend(q, k, latent, group, Scoring(scale, first_position))
        assert isinstance(value.op, ops.ChooseKeys)
        return choose_keys(inputs[0], self._pages[value.op.keys][0].read(group), group, value.op.group, value.width)

    def _recur(self, value: Value, inputs: list[Tensor], group: Group) -> Tensor:
        op, kept, logs = value.op, self._operands.kept, self._operands.logs
        if isinstance(op, ops.DeltaRule | ops.Scan):
            return recurrence.delta_rule(inputs, op.state, kept[op.state.name][0], logs.get(op.state.name), group)
        assert isinstance(op, ops.CausalConv | ops.Earlier)
        history = recurrence.read_history(inputs[0], kept[op.window.name][0], logs.get(op.window.name), group)
        if isinstance(op, ops.Earlier):
            return torch.cat(history[-2::-1], -1)
        return recurrence.convolve(op, history, self._operands.weights[op.taps], inputs[1:])
