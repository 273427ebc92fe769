"""The choice of a drafter that is the head of the target's circuit: an MTP head, a block drafter or an assistant."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

from outrider.circuit import Circuit
from outrider.errors import OptionError
from outrider.runner import RunnerPlan
from outrider.speculation.drafter import DrafterSpec, Setup
from outrider.speculation.drafters.draft_vocabulary import plan_rare_rows
from outrider.state.plan import PlanItem

HEAD_MODE = "mtp"  # the value of `speculate` that asks for the head alone, whichever kind it is
_DEFAULT_VOCAB = 32768


@dataclass(frozen=True)
class HeadSpec(DrafterSpec):
    """Of its subclasses, exactly one serves each circuit."""

    vocab: int  # how many tokens every draft scores
    was_asked_for: bool

    @staticmethod
    @abstractmethod
    def serves(circuit: Circuit) -> bool: ...

    @staticmethod
    def default_vocab(circuit: Circuit) -> int:
        return len(circuit.draft_vocabulary) or _DEFAULT_VOCAB

    @classmethod
    def choose(cls, setup: Setup) -> Self | None:
        """With `auto`, a draft model that was given takes the head's place."""
        circuit, name, is_named = setup.circuit, setup.model_name, setup.speculate == HEAD_MODE
        if not cls.serves(circuit):
            return None
        if is_named and not circuit.draft:
            raise OptionError(f"speculate is mtp, but {name} has no MTP head. Give it a draft_head, or use auto.")
        if is_named or (setup.speculate == "auto" and circuit.draft and not setup.draft_model):
            return cls(cls._vocab(circuit, setup.draft_vocab), is_named or setup.has_trained_head)
        if setup.draft_vocab:
            reason = "another drafter was chosen" if circuit.draft else f"{name} has none"
            raise OptionError(f"draft_vocab is a setting of the MTP head, but {reason}.")
        return None

    @property
    def is_optional(self) -> bool:
        return not self.was_asked_for

    def plan(self, target: RunnerPlan) -> list[PlanItem]:
        return [plan_rare_rows(target)]

    @classmethod
    def _vocab(cls, circuit: Circuit, wanted: int | None) -> int:
        rows = circuit.draft_scoring.lm_head.num_rows
        if rows == circuit.vocab_size:
            return min(wanted or cls.default_vocab(circuit), rows)
        if wanted not in (None, rows):
            raise OptionError(f"draft_vocab is {wanted:,}, but this drafter has a vocabulary of its own, of {rows:,}.")
        return rows
