"""One model on a backend: its memory plan, its pools, and its state as the prefix cache sees it."""

from outrider.runner.model_state import ModelState
from outrider.runner.plan import Capacity, RunnerPlan, plan_runner
from outrider.runner.runner import Runner

__all__ = ["Capacity", "ModelState", "Runner", "RunnerPlan", "plan_runner"]
