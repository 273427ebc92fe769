"""Counts the weights that a step reads, which in a model with experts grow with its rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from outrider.circuit import Circuit, Weight, ops


@dataclass(frozen=True)
class WeightsRead:
    """The weights of a step. The default is a model with no experts."""

    always: int = 1
    routed: tuple[tuple[float, int], ...] = ()  # for each share of its experts that a row chooses, all their weights

    @classmethod
    def of(cls, circuit: Circuit) -> Self:
        always, routed = 0, Counter[float]()
        for value in (*circuit.forward.values, *circuit.logits.values):
            size = sum(setting.size for setting in vars(value.op).values() if isinstance(setting, Weight))
            if isinstance(value.op, ops.Experts):
                chosen = value.inputs[1].width // 2
                routed[chosen / (value.op.up.stack_size or 1)] += size
            elif not isinstance(value.op, ops.Embed | ops.NgramEmbed):
                always += size
        return cls(always, tuple(routed.items()))

    def by(self, num_rows: int) -> float:
        """The expected count, if rows choose independently. An expert that several rows choose is read once."""
        return self.always + sum(size * (1 - (1 - share) ** num_rows) for share, size in self.routed)
