"""Speculative decoding: the engine's drafters, and the classic rule for any pair of models."""

from outrider.speculation.classic import (
    DecoderStats,
    DraftModel,
    SimpleDraftModel,
    SimpleTargetModel,
    SpeculativeDecoder,
    TargetModel,
)
from outrider.speculation.drafters.draft_fixed import DraftFixed
from outrider.speculation.drafters.mtp import MtpProposerState
from outrider.speculation.proposer import Context, Draft, Proposer, Verified

__all__ = [
    "Context",
    "DecoderStats",
    "Draft",
    "DraftFixed",
    "DraftModel",
    "MtpProposerState",
    "Proposer",
    "SimpleDraftModel",
    "SimpleTargetModel",
    "SpeculativeDecoder",
    "TargetModel",
    "Verified",
]
