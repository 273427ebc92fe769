"""A loaded model that takes requests. `LLM`, the command line and the server are thin faces of it."""

from outrider.service.generation import Delta, Generation
from outrider.service.loading import plan_memory
from outrider.service.memory_plan import MemoryPlan
from outrider.service.progress import Progress
from outrider.service.service import Service

__all__ = ["Delta", "Generation", "MemoryPlan", "Progress", "Service", "plan_memory"]
