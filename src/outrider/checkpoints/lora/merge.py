"""The arithmetic of a merge. Its sums are exact, so no BLAS, processor or thread count can change a bit."""

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints.store import Floats

Doubles = NDArray[np.float64]
_EXACT_BITS = 53


def merge_rows(rows: Floats, left: Floats, right: Floats, scale: float, magnitudes: Floats | None) -> Floats:
    """`rows + scale * left @ right`. With DoRA's `magnitudes`, each row is then scaled to have that length."""
    merged: Doubles = np.matmul(*_exact_factors(left, right))
    merged += 0.0  # the sign of a sum of zeros does depend on the order
    with np.errstate(all="ignore"):  # weights that are not finite show later, as logits that are not
        merged *= scale
        merged += rows
        if magnitudes is not None:
            squares = _fixed_point(merged * merged, 1, _EXACT_BITS - merged.shape[1].bit_length())
            merged *= (magnitudes / np.sqrt(squares.sum(axis=1)))[:, None]
        return merged.astype(np.float32)


def _exact_factors(left: Floats, right: Floats) -> tuple[Doubles, Doubles]:
    """The factors, with so few bits that every partial sum of their product fits a double."""
    bits = (_EXACT_BITS - len(right).bit_length()) // 2  # 22 at rank 256
    return _fixed_point(left.astype(np.float64), 1, bits), _fixed_point(right.astype(np.float64), 0, bits)


def _fixed_point(values: Doubles, axis: int, bits: int) -> Doubles:
    """Rounds each line along an axis to whole multiples of one power of two, none of them above 2 ** bits."""
    _, exponents = np.frexp(np.abs(values).max(axis=axis, keepdims=True))
    steps = np.ldexp(1.0, exponents - bits)
    return np.asarray(np.rint(values / steps) * steps)
