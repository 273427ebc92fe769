"""A loaded model: a `GenerationRequest` goes in, and `Delta`s come out.

`LLM`, the command line and the server only translate to and from those two.
"""

from outrider.engine import Outputs
from outrider.service.delta import Delta, Token
from outrider.service.generation import Generation
from outrider.service.opening import need_generation, need_pooling, open_service
from outrider.service.pooled import Pooled
from outrider.service.pooling import PoolingService
from outrider.service.request import GenerationRequest
from outrider.service.service import Service
from outrider.text.reply import CallPart

__all__ = [
    "CallPart",
    "Delta",
    "Generation",
    "GenerationRequest",
    "Outputs",
    "Pooled",
    "PoolingService",
    "Service",
    "Token",
    "need_generation",
    "need_pooling",
    "open_service",
]
