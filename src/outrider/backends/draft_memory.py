"""The native memory behind the `memory` drafter. It lives on the host, whatever backend runs the model."""

from collections.abc import Sequence

from outrider.backends.native._native import DraftMemory as DraftMemory
from outrider.backends.native._native import Trail as Trail
from outrider.sampling import SamplingParams


def start_trail(memory: DraftMemory, tokens: Sequence[int], length: int, params: SamplingParams) -> Trail:
    """Follows a sequence from its first `length` tokens on, and remembers the last of those."""
    tail = tokens[max(length - DraftMemory.TAIL_TOKENS, 0) : length]
    rule = params.temperature or 0, params.top_k or 0, params.top_p or 1, params.min_p or 0, (params.seed or 0) % 2**64
    return memory.start(tail, length, *rule)
