"""One model's programs and pools."""

from outrider.runner.plan import Capacity, RunnerPlan, plan_runner
from outrider.runner.runner import Runner

__all__ = ["Capacity", "Runner", "RunnerPlan", "plan_runner"]
