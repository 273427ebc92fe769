"""A fast, repeatable inference engine for hybrid language models.

The public names are those in the `__all__` of this package, of `outrider.state` and of `outrider.speculation`.
All else may change.
"""

from outrider.async_llm import AsyncLLM
from outrider.errors import OutriderError
from outrider.llm import LLM
from outrider.models import load_circuit
from outrider.results import Piece, Result, Stats
from outrider.sampling import SamplingParams

__all__ = ["LLM", "AsyncLLM", "OutriderError", "Piece", "Result", "SamplingParams", "Stats", "load_circuit"]
