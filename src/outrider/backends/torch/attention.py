"""Attention over paged state."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.backends.torch.batch import Group, TensorBatch
from outrider.backends.torch.layout import SCORE_VALUES


class Pages(NamedTuple):
    """One array of an attention cache, in all blocks."""

    values: Tensor  # [blocks, tokens, heads, dim]
    scales: Tensor | None  # [blocks, tokens, heads], for int8

    def write(self, batch: TensorBatch, x: Tensor) -> None:
        x = x.unflatten(1, self.values.shape[2:])
        if self.scales is not None:
            scales = self.scales[batch.blocks, batch.offsets] = x.abs().amax(-1) / 127
            x = (x / scales[..., None]).nan_to_num().round()
        self.values[batch.blocks, batch.offsets] = x.to(self.values.dtype)

    def read(self, group: Group) -> Tensor:
        """[chunks, keys, heads, dim]"""
        values = self.values[group.blocks].float()
        return (values if self.scales is None else values * self.scales[group.blocks][..., None]).flatten(1, 2)


def open_pages(arrays: list[Tensor]) -> tuple[Pages, Pages]:
    """From an attention cache's arrays to K and V, or to the latents and the shared part of the keys."""
    if arrays[0].ndim == 3:  # a latent cache is as one head
        arrays = [array[:, :, None] for array in arrays]
    first, second, *scales = arrays
    return Pages(first, scales[0] if scales else None), Pages(second, scales[1] if scales else None)


def attend(q: Tensor, k: Tensor, v: Tensor, group: Group, scale: float, first_position: int = 0) -> Tensor:
    """From [chunks, rows, query heads * dim], and K and V as `Pages.read` gives them, to [chunks, rows, width]."""
    positions, keys = group.positions[:, group.num_pending :], torch.arange(k.shape[1], device=k.device)
    q = q.unflatten(2, (k.shape[2], -1, k.shape[3])) * scale  # [chunks, rows, KV heads, heads of each, dim]
    is_written = (keys >= first_position) & (keys <= positions[:, -1:])
    v = v.where(is_written[..., None, None], 0)  # a weight of 0 would not hide a NaN
    rows = max(1, SCORE_VALUES // (q[:, 0, ..., 0].numel() * len(keys)))
    outputs = []
    for queries, own in zip(q.split(rows, 1), positions.split(rows, 1), strict=True):
        is_seen = is_written[:, None] & (keys <= own[..., None])
        scores = torch.einsum("crhgd,ckhd->chgrk", queries, k).where(is_seen[:, None, None], -torch.inf)
        outputs.append(torch.einsum("chgrk,ckhd->crhgd", scores.softmax(-1), v).flatten(2))
    return torch.cat(outputs, 1)
