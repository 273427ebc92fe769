"""The built-in drafters. Each is one module, and one entry in `DRAFTERS`."""

from outrider.speculation.drafter import DrafterOptions, DrafterSpec, Setup
from outrider.speculation.drafters.assistant import AssistantSpec
from outrider.speculation.drafters.block import BlockSpec
from outrider.speculation.drafters.custom import CustomSpec
from outrider.speculation.drafters.draft_model import DraftModelSpec
from outrider.speculation.drafters.memory import MemorySpec
from outrider.speculation.drafters.mtp import MtpSpec
from outrider.speculation.drafters.ngram import NgramSpec

# The cheapest first.
DRAFTERS: tuple[type[DrafterSpec], ...] = (
    NgramSpec,
    MemorySpec,
    MtpSpec,
    AssistantSpec,
    BlockSpec,
    DraftModelSpec,
    CustomSpec,
)
MODES = ("auto", "off", *(kind.mode for kind in DRAFTERS if kind.mode))  # of the `speculate` option


def check_drafter_options(options: DrafterOptions) -> None:
    for kind in reversed(DRAFTERS):  # a costlier drafter takes a cheaper one's place, so its mistake is named first
        kind.check(options)


def choose_drafters(setup: Setup) -> tuple[DrafterSpec, ...]:
    return tuple(spec for kind in DRAFTERS if (spec := kind.choose(setup)))
