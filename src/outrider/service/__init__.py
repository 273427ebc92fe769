"""A loaded model that takes requests. `LLM`, the command line and the server are thin faces of it."""

from outrider.service.generation import Delta, Generation
from outrider.service.service import Service

__all__ = ["Delta", "Generation", "Service"]
