"""A loaded model that takes requests. `LLM` and the command line are thin faces of it."""

from outrider.service.generation import Generation
from outrider.service.memory_plan import MemoryPlan
from outrider.service.progress import Progress
from outrider.service.service import Service, plan_memory

__all__ = ["Generation", "MemoryPlan", "Progress", "Service", "plan_memory"]
