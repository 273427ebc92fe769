"""Attention over paged state and over rings."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from outrider.backends.torch.batch import Group, TensorBatch
from outrider.backends.torch.layout import SCORE_VALUES
from outrider.circuit import ops


class Pages(NamedTuple):
    """One array of an attention cache, in all blocks, or of a ring, in all slots."""

    values: Tensor  # [blocks or slots, tokens, heads, dim]
    scales: Tensor | None  # [blocks or slots, tokens, heads], for int8

    def write(self, batch: TensorBatch, x: Tensor) -> None:
        self._put((batch.blocks, batch.offsets), self._narrow(x))

    def read(self, group: Group) -> Tensor:
        """[chunks, keys, heads, dim]"""
        return self._widen((group.blocks,)).flatten(1, 2)

    def slide(self, group: Group, x: Tensor, window: int) -> Tensor:
        """Writes a group's rows to their rings. Returns them as `read` does, after the `window - 1` before them."""
        capacity, new, slots = self.values.shape[1], self._narrow(x), group.slots[:, None]
        before = self._widen((slots, window_positions(group, window)[:, : window - 1] % capacity))
        last = (slice(None), slice(-capacity, None))
        newest = Pages(new.values[last], None if new.scales is None else new.scales[last])
        self._put((slots, group.own_positions[last] % capacity), newest)
        return torch.cat([before, new._widen((slice(None),))], 1)

    def window(self, group: Group, window: int) -> Tensor:
        """As `slide`, for rows that their rings already hold."""
        return self._widen((group.slots[:, None], window_positions(group, window) % self.values.shape[1]))

    def _narrow(self, x: Tensor) -> "Pages":
        x, scales = x.unflatten(-1, self.values.shape[2:]), None
        if self.scales is not None:
            scales = x.abs().amax(-1) / 127
            x = (x / scales[..., None]).nan_to_num().round()
        return Pages(x.to(self.values.dtype), scales)

    def _put(self, places: tuple[Tensor, Tensor], new: "Pages") -> None:
        self.values[places] = new.values
        if self.scales is not None and new.scales is not None:
            self.scales[places] = new.scales

    def _widen(self, places: tuple[Tensor | slice, ...]) -> Tensor:
        values = self.values[places].float()
        return values if self.scales is None else values * self.scales[places][..., None]


def open_pages(arrays: list[Tensor]) -> list[Pages]:
    """From a state's arrays to K and V, to the latents and the shared part of the keys, or to an indexer's keys."""
    if arrays[0].ndim == 3:  # it is as one head
        arrays = [array[:, :, None] for array in arrays]
    if arrays[0].dtype != torch.int8:
        return [Pages(values, None) for values in arrays]
    return list(map(Pages, arrays, arrays[len(arrays) // 2 :]))


def window_positions(group: Group, window: int) -> Tensor:
    """[chunks, keys]: the positions of what `Pages.slide` returns. Those before a sequence's start are negative."""
    own = group.own_positions
    return own[:, :1] + torch.arange(1 - window, own.shape[1], device=own.device)


class Scoring(NamedTuple):
    """Which keys a query sees, and what is added to their scores, as in `ops.Attend`."""

    scale: float
    first_position: int = 0
    window: int | None = None
    sinks: Tensor | None = None  # [chunks, rows, width], as are the next two
    relative: Tensor | None = None
    chosen: Tensor | None = None
    distances: Tensor | None = None
    chosen_group: int | None = None
    is_bidirectional: bool = False


def attend(q: Tensor, k: Tensor, v: Tensor, group: Group, how: Scoring, keys: Tensor | None = None) -> Tensor:
    """From [chunks, rows, query heads * dim], and K and V as `Pages` gives them, to [chunks, rows, width].

    `keys` has their positions, if those do not count from 0.
    """
    positions = group.own_positions
    keys = torch.arange(k.shape[1], device=k.device).expand(len(k), -1) if keys is None else keys
    q = q.unflatten(2, (k.shape[2], -1, k.shape[3])) * how.scale  # [chunks, rows, KV heads, heads of each, dim]
    is_written = (keys >= how.first_position) & (keys <= positions[:, -1:])
    v = v.where(is_written[..., None, None], 0)  # a weight of 0 would not hide a NaN
    step = max(1, SCORE_VALUES // (q[:, 0, ..., 0].numel() * keys.shape[1]))
    outputs = []
    for rows in (slice(first, first + step) for first in range(0, q.shape[1], step)):
        back = positions[:, rows, None] - keys[:, None]  # [chunks, rows, keys]
        last_seen = group.last_seen if how.is_bidirectional else positions
        is_seen = is_written[:, None] & (keys[:, None] <= last_seen[:, rows, None]) & (back < (how.window or torch.inf))
        if how.chosen is not None and how.chosen_group:
            is_seen &= _is_chosen(how.chosen[:, rows], positions[:, rows], k.shape[1], how.chosen_group)
        scores = torch.einsum("crhgd,ckhd->crhgk", q[:, rows], k)
        if how.relative is not None and how.distances is not None:
            biases = pad(how.relative[:, rows].unflatten(2, (*q.shape[2:4], -1)) @ how.distances, (0, 1))
            scores += biases.gather(-1, back.clamp(0, how.distances.shape[1])[:, :, None, None].expand_as(scores))
        scores = scores.where(is_seen[:, :, None, None], -torch.inf)
        if how.sinks is not None:
            scores = torch.cat([scores, how.sinks[:, rows].unflatten(2, (*q.shape[2:4], 1))], -1)
        outputs.append(torch.einsum("crhgk,ckhd->crhgd", scores.softmax(-1)[..., : k.shape[1]], v).flatten(2))
    return torch.cat(outputs, 1)


def attend_in_items(op: ops.ItemAttention, inputs: list[Tensor]) -> Tensor:
    """Q, K and V are [items, rows, width], as is the result."""
    q, k, v = (x.unflatten(2, (-1, op.head_dim)).transpose(1, 2) for x in inputs)
    out = scaled_dot_product_attention(q, k, v, scale=op.scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def choose_keys(q: Tensor, k: Tensor, group: Group, size: int, count: int) -> Tensor:
    """`ops.ChooseKeys`, for groups of `size` positions. Spare columns have groups that are not whole yet."""
    k = k[:, size - 1 :: size, 0]
    k = pad(k, (0, 0, 0, max(count - k.shape[1], 0)))
    q = q.unflatten(2, (-1, k.shape[2]))
    step = max(1, SCORE_VALUES // (q[:, 0, :, 0].numel() * k.shape[1]))
    chosen = []
    for queries, positions in zip(q.split(step, 1), group.own_positions.split(step, 1), strict=True):
        is_whole = torch.arange(k.shape[1], device=k.device) < (positions[..., None] + 1) // size
        scores = torch.einsum("crhd,ckd->crhk", queries, k).relu().sum(2).where(is_whole, -1)
        chosen.append(scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values.float())
    return torch.cat(chosen, 1)


def _is_chosen(chosen: Tensor, positions: Tensor, num_keys: int, size: int) -> Tensor:
    """[chunks, rows, keys]: whether a key lies in a chosen group, or beyond the whole ones."""
    groups = torch.arange(max(num_keys // size + 1, chosen.shape[2]), device=chosen.device)
    is_kept = (groups >= (positions[..., None] + 1) // size).scatter(2, chosen.long(), True)
    return is_kept.repeat_interleave(size, 2)[..., :num_keys]
