"""Loads a model for a command. A command first looks for the mistakes that need no weights, as those take a while."""

from outrider.checkpoints import Checkpoint
from outrider.cli import output
from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.service import PoolingService, Service, need_generation
from outrider.service.opening import load_service


def load(files: ModelFiles, options: EngineOptions) -> Service:
    return need_generation(load_any(files, options))


def load_any(files: ModelFiles | Checkpoint, options: EngineOptions) -> Service | PoolingService:
    """Loads under progress bars, and prints the start-up line."""
    service = load_service(files, options, Progress())
    output.note(service.summary)
    return service
