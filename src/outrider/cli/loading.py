"""Loads a model for a command. A command first looks for the mistakes that need no weights, as those take a while."""

from contextlib import suppress

from outrider.checkpoints import Checkpoint
from outrider.cli import output
from outrider.errors import CheckpointError
from outrider.loading import ModelFiles, Progress
from outrider.models.towers import NoTower
from outrider.options import EngineOptions
from outrider.service import PoolingService, Service, need_generation
from outrider.service.opening import load_service


def load(files: ModelFiles, options: EngineOptions) -> Service:
    return need_generation(load_any(files, options))


def download(files: ModelFiles | Checkpoint, options: EngineOptions) -> Checkpoint:
    """Fetches a model's weights, and those of any vision tower, whether or not they would fit in memory."""
    checkpoint = files.checkpoint if isinstance(files, ModelFiles) else files
    with Progress().bar("Downloading", in_bytes=True) as on_download:
        if checkpoint.fetch_weights:
            checkpoint.fetch_weights(on_download)
        if isinstance(files, ModelFiles) and options.vision in (None, "on"):
            with suppress(NoTower if options.vision else CheckpointError):
                files.find_tower(options.vision).download(on_download)
    return checkpoint


def load_any(files: ModelFiles | Checkpoint, options: EngineOptions) -> Service | PoolingService:
    """Loads under progress bars, and prints the start-up line."""
    service = load_service(files, options, Progress())
    output.note(service.summary)
    return service
