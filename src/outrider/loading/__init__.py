"""All that happens before the first request: opening a model, fitting it into memory, and building its engine."""

from outrider.loading.fit import memory_warnings
from outrider.loading.load import Loaded, load, open_model, plan_memory
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.loading.progress import Progress

__all__ = ["Loaded", "MemoryPlan", "ModelFiles", "Progress", "load", "memory_warnings", "open_model", "plan_memory"]
