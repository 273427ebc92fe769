"""Compares long lists of tokens, or texts, a slice at a time."""

from collections.abc import Sequence

_STRIDE = 256


def common_length(a: Sequence[object], b: Sequence[object], b_start: int = 0) -> int:
    """How many of the first items of `a` equal those of `b` from `b_start` on."""
    most, length, stride = min(len(a), len(b) - b_start), 0, _STRIDE
    while stride and length < most:
        end = min(length + stride, most)
        if a[length:end] == b[b_start + length : b_start + end]:
            length = end
        else:
            stride //= 4
    return length
