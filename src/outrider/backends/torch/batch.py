"""A ragged step as tensors. Chunks of one shape form a group, which attention and recurrence run as one batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.backends import BLOCK_TOKENS, Chunk
from outrider.backends.torch.layout import GROUP_CHUNKS

_Member = tuple[Chunk, range]  # with its rows' places in the step


@dataclass(frozen=True, eq=False)
class Group:
    """Chunks of one shape."""

    rows: Tensor  # [chunks, rows]: their places in the step
    slots: Tensor  # [chunks]
    blocks: Tensor  # [chunks, blocks], padded with block 0
    positions: Tensor  # [chunks, pending + rows]: from `committed` on
    last_seen: Tensor  # [chunks, rows]: the position of each row's last key, where attention is bidirectional
    is_new: Tensor  # [chunks]: the slot has seen no token, so its bytes mean nothing
    num_pending: int  # the logged rows before the chunk
    num_committing: int  # the rows, logged ones first, that go into the slot

    @property
    def own_positions(self) -> Tensor:
        """[chunks, rows]"""
        return self.positions[:, self.num_pending :]


@dataclass(frozen=True)
class TensorBatch:
    """A step's rows, and its chunks in groups."""

    tokens: Tensor  # [rows], as are the next three
    positions: Tensor
    blocks: Tensor
    offsets: Tensor  # within the block
    groups: list[Group]
    rope_positions: Tensor  # [rows, 3]
    embeddings: list[tuple[int, Tensor]]  # runs of rows that bring their own, each with its first row


def make_batch(chunks: Sequence[Chunk], device: torch.device, group_keys: int) -> TensorBatch:
    """A group of several chunks has at most `group_keys` keys, padding included."""

    def numbers(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    shapes: dict[tuple[int, int, int], list[_Member]] = defaultdict(list)
    tokens: list[int] = []
    positions: list[int] = []
    blocks: list[int] = []
    rope_positions: list[Sequence[int]] = []
    embeddings = []
    for chunk in chunks:
        embeddings += [(len(tokens) + first, torch.tensor(rows, device=device)) for first, rows in chunk.embeddings]
        shape = len(chunk.tokens), chunk.start - chunk.committed, chunk.commit_to - chunk.committed
        shapes[shape].append((chunk, range(len(tokens), len(tokens) + len(chunk.tokens))))
        own = range(chunk.start, chunk.start + len(chunk.tokens))
        tokens += chunk.tokens
        positions += own
        rope_positions += [[at] * 3 for at in own] if chunk.positions is None else chunk.positions.tolist()
        blocks += [chunk.blocks[position // BLOCK_TOKENS] for position in own if chunk.blocks]
    groups = []
    parts = [(shape, members) for shape, alike in shapes.items() for members in _split(alike, group_keys)]
    for (num_rows, num_pending, num_committing), members in parts:
        width = _num_blocks(members[0])
        committed = numbers([chunk.committed for chunk, _ in members])
        groups.append(
            Group(
                rows=numbers([list(rows) for _, rows in members]),
                slots=numbers([chunk.slot for chunk, _ in members]),
                blocks=numbers([[*chunk.blocks, *[0] * width][:width] for chunk, _ in members]),
                positions=committed[:, None] + torch.arange(num_pending + num_rows, device=device),
                last_seen=numbers([[end - 1 for end in chunk.key_ends()] for chunk, _ in members]),
                is_new=committed == 0,
                num_pending=num_pending,
                num_committing=num_committing,
            )
        )
    per_row = numbers(tokens), numbers(positions), numbers(blocks), numbers(positions) % BLOCK_TOKENS
    return TensorBatch(*per_row, groups, numbers(rope_positions).view(-1, 3), embeddings)


def _split(members: list[_Member], group_keys: int) -> Iterator[list[_Member]]:
    """Each part begins with its longest."""
    rest = sorted(members, key=_num_blocks, reverse=True)
    while rest:
        count = min(max(1, group_keys // (BLOCK_TOKENS * max(1, _num_blocks(rest[0])))), GROUP_CHUNKS)
        yield rest[:count]
        del rest[:count]


def _num_blocks(member: _Member) -> int:
    chunk, rows = member
    return -(-(chunk.start + len(rows)) // BLOCK_TOKENS)
