"""The refusal of a drafter that was made for another model."""

from outrider.circuit import Circuit
from outrider.errors import CheckpointError


class MisfitError(CheckpointError):
    """A drafter is sound, but for another model."""


def misfit(drafter: str, reason: str) -> MisfitError:
    return MisfitError(f"The drafter {drafter} is for another model: {reason}.")


def check_sizes(drafter: str, width: int, vocab_size: int, target: Circuit) -> None:
    if width != target.width:
        raise misfit(drafter, f"it needs a width of {width:,}, and this one has {target.width:,}")
    if vocab_size != target.vocab_size:
        raise misfit(drafter, f"it needs {vocab_size:,} tokens, and this one has {target.vocab_size:,}")
