"""The step loop. It sees only token ids."""

from outrider.engine.engine import Engine
from outrider.engine.request import Listener, Logprobs, Request
from outrider.engine.sampling import Sampling
from outrider.engine.thread import EngineThread, check_not_forked

__all__ = ["Engine", "EngineThread", "Listener", "Logprobs", "Request", "Sampling", "check_not_forked"]
