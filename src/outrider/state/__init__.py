"""Sizes the pools that hold a model's state, and gives that state a form that can be stored."""

from outrider.circuit.states import StateDtype
from outrider.state.layer_cache import GdnState, GqaKv, KdaState, LayerCache, MlaKv
from outrider.state.plan import KvInputs, StateInputs, StatePlan, VerifyInputs, plan_state

__all__ = [
    "GdnState",
    "GqaKv",
    "KdaState",
    "KvInputs",
    "LayerCache",
    "MlaKv",
    "StateDtype",
    "StateInputs",
    "StatePlan",
    "VerifyInputs",
    "plan_state",
]
