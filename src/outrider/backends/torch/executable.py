"""One graph, interpreted value by value."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.backends import Buffer, Chunk
from outrider.backends.torch import recurrence
from outrider.backends.torch.attention import attend, open_pages
from outrider.backends.torch.batch import Group, TensorBatch, make_batch
from outrider.backends.torch.functions import compute
from outrider.backends.torch.memory import allocating, as_tensor
from outrider.circuit import Graph, Value, Weight, ops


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
        self._pages = {cache: open_pages(operands.kept[cache.name]) for cache in graph.states if cache.is_paged}

    def run(self, chunks: Sequence[Chunk], hidden: Sequence[Buffer]) -> Tensor:
        results: dict[Value, Tensor] = {}
        with torch.no_grad(), allocating(self._operands.device):
            batch = make_batch(chunks, self._operands.device, self._operands.group_keys)
            for value in self._graph.values:
                if self._operands.halted.is_set():
                    raise RuntimeError("The device has been halted.")
                if isinstance(value.op, ops.Hidden):
                    results[value] = torch.cat([as_tensor(part) for part in hidden])
                else:
                    results[value] = self._compute(value, [results[operand] for operand in value.inputs], batch)
                for operand in set(value.inputs):
                    if self._last_users[operand] is value:
                        del results[operand]
            return results[self._graph.output]

    def _compute(self, value: Value, inputs: list[Tensor], batch: TensorBatch) -> Tensor:
        match value.op:
            case ops.StoreKv(cache) | ops.StoreLatent(cache):
                for pages, x in zip(self._pages[cache], inputs, strict=True):
                    pages.write(batch, x)
                return inputs[0][:, :0]
            case ops.Attend() | ops.AttendLatent() | ops.CausalConv() | ops.DeltaRule():
                out = inputs[0].new_empty(len(batch.tokens), value.width)
                for group in batch.groups:
                    # A chunk of no rows only commits its slot.
                    if group.rows.numel() or isinstance(value.op, ops.CausalConv | ops.DeltaRule):
                        out[group.rows] = self._mix_positions(value.op, [x[group.rows] for x in inputs], group)
                return out
        return compute(value, inputs, self._operands.weights, batch.tokens, batch.positions)

    def _mix_positions(
        self, op: ops.Attend | ops.AttendLatent | ops.CausalConv | ops.DeltaRule, inputs: list[Tensor], group: Group
    ) -> Tensor:
        kept, logs = self._operands.kept, self._operands.logs
        match op:
            case ops.Attend(cache, scale, first_position):
                k, v = (pages.read(group) for pages in self._pages[cache])
                return attend(inputs[0], k, v, group, scale, first_position)
            case ops.AttendLatent(latents, scale):
                latent, shared = (pages.read(group) for pages in self._pages[latents])
                halves = (
                    inputs[0].unflatten(2, (-1, latents.latent_dim)),
                    inputs[1].unflatten(2, (-1, latents.shared_dim)),
                )
                return attend(torch.cat(halves, -1).flatten(2), torch.cat([latent, shared], -1), latent, group, scale)
            case ops.CausalConv(taps, window):
                weights = self._operands.weights[taps]
                return recurrence.convolve(inputs[0], weights, kept[window.name][0], logs.get(window.name), group)
            case ops.DeltaRule(h):
                return recurrence.delta_rule(inputs, h, kept[h.name][0], logs.get(h.name), group)
