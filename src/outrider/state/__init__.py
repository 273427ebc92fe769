"""Sizes the pools that hold a model's state."""

from outrider.state.plan import KvInputs, StateDtype, StateInputs, StatePlan, VerifyInputs, plan_state

__all__ = ["KvInputs", "StateDtype", "StateInputs", "StatePlan", "VerifyInputs", "plan_state"]
