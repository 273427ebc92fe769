"""The step loop. It sees only token ids, and the embeddings of images."""

from outrider.backends import Logprobs
from outrider.engine.engine import Engine
from outrider.engine.images import PlacedImage, PromptImages
from outrider.engine.request import HiddenRows, Listener, Outputs, Request
from outrider.engine.thread import EngineThread, check_not_forked

__all__ = [
    "Engine",
    "EngineThread",
    "HiddenRows",
    "Listener",
    "Logprobs",
    "Outputs",
    "PlacedImage",
    "PromptImages",
    "Request",
    "check_not_forked",
]
