"""A ragged step as tensors. Chunks of one shape form a group, which attention and recurrence run as one batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.backends import Chunk
from outrider.backends.native import BLOCK_TOKENS

_MOST_PADDED_BLOCKS = 2048  # of a group with several chunks, whose keys are all widened at once


@dataclass(frozen=True)
class Group:
    rows: Tensor  # [chunks, rows]: their places in the step
    slots: Tensor  # [chunks]
    blocks: Tensor  # [chunks, blocks], padded with block 0
    positions: Tensor  # [chunks, pending + rows]: from `settled` on
    is_new: Tensor  # [chunks]: the slot has seen no token, so its bytes mean nothing
    num_pending: int  # the logged rows before the chunk
    num_settling: int  # the rows, logged ones first, that go into the slot


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows], as are the next three
    positions: Tensor
    blocks: Tensor
    offsets: Tensor  # within the block
    groups: list[Group]


def make_batch(chunks: Sequence[Chunk], device: torch.device) -> Batch:
    def numbers(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    shapes: dict[tuple[int, int, int, int], list[tuple[Chunk, range]]] = defaultdict(list)
    tokens: list[int] = []
    positions: list[int] = []
    blocks: list[int] = []
    for index, chunk in enumerate(chunks):
        alone = index if len(chunk.blocks) * len(chunks) > _MOST_PADDED_BLOCKS else -1
        shape = len(chunk.tokens), chunk.start - chunk.settled, chunk.settle_to - chunk.settled, alone
        shapes[shape].append((chunk, range(len(tokens), len(tokens) + len(chunk.tokens))))
        own = range(chunk.start, chunk.start + len(chunk.tokens))
        tokens += chunk.tokens
        positions += own
        blocks += [chunk.blocks[position // BLOCK_TOKENS] for position in own if chunk.blocks]
    groups = []
    for (num_rows, num_pending, num_settling, _), members in shapes.items():
        width = max(-(-(chunk.start + num_rows) // BLOCK_TOKENS) for chunk, _ in members)
        settled = numbers([chunk.settled for chunk, _ in members])
        groups.append(
            Group(
                rows=numbers([list(rows) for _, rows in members]),
                slots=numbers([chunk.slot for chunk, _ in members]),
                blocks=numbers([[*chunk.blocks, *[0] * width][:width] for chunk, _ in members]),
                positions=settled[:, None] + torch.arange(num_pending + num_rows, device=device),
                is_new=settled == 0,
                num_pending=num_pending,
                num_settling=num_settling,
            )
        )
    return Batch(numbers(tokens), numbers(positions), numbers(blocks), numbers(positions) % BLOCK_TOKENS, groups)
