"""The head that training starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outrider.checkpoints import TensorStore
from outrider.circuit import Circuit
from outrider.loading.drafters import has_head_tensors
from outrider.loading.trained_head import TrainedHead
from outrider.models.layers.induction_head import InductionShape
from outrider.models.layers.mtp import HeadShape


@dataclass(frozen=True)
class Start:
    """A head to start from, or only the shape of a new one."""

    description: str
    identity: str
    shape: HeadShape | InductionShape
    tensors: TensorStore | None = None  # None is a new head
    vocabulary: tuple[int, ...] = ()


@contextmanager
def open_start(
    name: str, circuit: Circuit, store: TensorStore, given: TrainedHead | None, *, from_scratch: bool
) -> Iterator[Start]:
    """Opens the head to start from. A given one need only fit the model's sizes: it may be from before a fine-tune."""
    if given:
        with given.open_tensors(given.attach(name, circuit)) as tensors:
            yield Start(str(given.folder), given.checksum, given.shape, tensors, given.vocabulary)
    elif (
        circuit.draft and not from_scratch and has_head_tensors(circuit, store) and (own := HeadShape.of(circuit.draft))
    ):
        yield Start("the model's own head", "own", own, store)
    else:
        yield Start("scratch", "scratch", InductionShape.for_width(circuit.width))
