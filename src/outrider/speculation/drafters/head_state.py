"""A head's state in the prefix cache."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from outrider.backends import Bytes
from outrider.circuit import DRAFT
from outrider.errors import BlobError
from outrider.runner import ModelState, Runner
from outrider.runner.fingerprint import fingerprint
from outrider.runner.model_state import MISFIT
from outrider.state.frames import BytesLike
from outrider.state.plan import HIDDEN_POOL


class HeadState(ModelState):
    """The head's K and V. If the target has snapshots, the head's share of one is the hidden state it reads next."""

    def __init__(self, runner: Runner, target: ModelState) -> None:
        super().__init__(runner, DRAFT)
        self._target = target
        self.slots = [runner.pools[HIDDEN_POOL][:, : 4 * runner.plan.circuit.draft_width]] if target.slots else []

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self._runner, self._graph, self._target.fingerprint)

    def snapshot_to_sections(self, snapshot: Bytes, num_tokens: int) -> list[bytes]:
        return [snapshot.tobytes()] if self.slots else []

    def snapshot_from_sections(self, sections: Sequence[BytesLike], num_tokens: int) -> Bytes:
        if [len(section) for section in sections] != [pool.shape[1] for pool in self.slots]:
            raise BlobError(MISFIT)
        return np.frombuffer(b"".join(sections), np.uint8)


class BlockState(ModelState):
    """The K and V that a block drafter has made of the target's hidden states. It has no share in a snapshot."""

    def __init__(self, runner: Runner, target: ModelState) -> None:
        super().__init__(runner, DRAFT)
        self._target = target
        self.slots, self._slotted = [], []  # its convolutions reach over one block only

    @cached_property
    def fingerprint(self) -> bytes:
        block = self._runner.plan.circuit.draft_block
        assert block
        return fingerprint(self._runner, block.context, self._target.fingerprint + repr(block.layers).encode())
