"""Attention over paged state, in the native backend's page layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.backends.native import BLOCK_TOKENS
from outrider.backends.torch.batch import Batch, Group
from outrider.backends.torch.layout import SCORE_VALUES
from outrider.circuit import KvCache, LatentCache


class Pages(NamedTuple):
    values: Tensor  # [blocks, tokens, heads, dim]
    scales: Tensor | None  # [blocks, tokens, heads], for int8

    def write(self, batch: Batch, x: Tensor) -> None:
        x = x.unflatten(1, self.values.shape[2:])
        if self.scales is not None:
            scales = self.scales[batch.blocks, batch.offsets] = x.abs().amax(-1) / 127
            x = (x / scales[..., None]).nan_to_num().round()
        self.values[batch.blocks, batch.offsets] = x.to(self.values.dtype)

    def read(self, group: Group) -> Tensor:
        """[chunks, keys, heads, dim]"""
        values = self.values[group.blocks].float()
        return (values if self.scales is None else values * self.scales[group.blocks][..., None]).flatten(1, 2)


def open_pages(memory: Tensor, cache: KvCache | LatentCache, dtype: torch.dtype) -> tuple[Pages, Pages]:
    """K and V, or the latents and the shared part of the keys."""
    if isinstance(cache, KvCache):
        pages, dim = memory.unflatten(1, (cache.heads, -1)), cache.head_dim
        size = 2 * BLOCK_TOKENS * dim * dtype.itemsize
        k, v = pages[..., :size].view(dtype).chunk(2, -1)
        halves = k.unflatten(2, (dim, -1)).permute(0, 3, 1, 2), v.unflatten(2, (-1, dim)).transpose(1, 2)
    else:
        pages, size = memory[:, None], BLOCK_TOKENS * (cache.latent_dim + cache.shared_dim) * dtype.itemsize
        rows = memory[:, :size].view(dtype).unflatten(1, (BLOCK_TOKENS, 1, -1))
        halves = rows[..., : cache.latent_dim], rows[..., cache.latent_dim :]
    if dtype is not torch.int8:
        return Pages(halves[0], None), Pages(halves[1], None)
    scales = pages[..., size:].view(torch.float32).mT.chunk(2, 1)
    return Pages(halves[0], scales[0]), Pages(halves[1], scales[1])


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
