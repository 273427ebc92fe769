"""Chooses a prompt's snapshot positions: the places at which a later request is likely to resume."""

from bisect import insort
from collections.abc import Iterable
from itertools import pairwise

NEAR_TOKENS = 16  # a snapshot this close before a place serves it well enough
LONGEST_GAP_TOKENS = 1024  # so that an edit loses no more than this


def choose_snapshot_positions(
    length: int, resumed_at: int, boundaries: Iterable[int], branches: Iterable[int]
) -> list[int]:
    """The positions for a prompt's snapshots, in order.

    `boundaries` are the ends of messages. `branches` are where other prompts leave this one.
    """
    positions = sorted({resumed_at, *(place for place in boundaries if resumed_at < place < length)})
    for branch in sorted(branch for branch in branches if branch > resumed_at):
        add_snapshot_position(positions, min(branch, length - 1))
    if length - positions[-1] > NEAR_TOKENS:  # a repeated prompt must still feed its last token
        positions.append(length - 1)
    spaced = [place for first, last in pairwise(positions) for place in range(first, last, LONGEST_GAP_TOKENS)]
    return [*spaced, positions[-1]][1:]


def add_snapshot_position(positions: list[int], place: int) -> None:
    if not any(0 <= place - position <= NEAR_TOKENS for position in positions):
        insort(positions, place)
