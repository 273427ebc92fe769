"""Loads any model as the service that its files call for, and finds what can serve a request."""

import os

from outrider.checkpoints import Checkpoint
from outrider.errors import RequestError
from outrider.loading import ModelFiles, Progress
from outrider.loading.load import open_backend
from outrider.models import open_checkpoint
from outrider.models.pooling import is_encoder, is_pooled
from outrider.options import EngineOptions
from outrider.service.decoder_embedder import EmbeddingService
from outrider.service.embedder import Embedder
from outrider.service.judge import Judge, cannot_pool
from outrider.service.pooling import PoolingService
from outrider.service.service import Service
from outrider.text.template_file import read_template


def open_service(model: str | os.PathLike[str], options: EngineOptions, progress: Progress) -> Service | PoolingService:
    return load_service(open_files(model, options), options, progress)


def open_files(model: str | os.PathLike[str], options: EngineOptions) -> ModelFiles | Checkpoint:
    """A generating model's files, or an encoder's checkpoint. Bad options are refused before any download."""
    open_backend(options)
    if options.chat_template is not None:
        read_template(options.chat_template)
    return files_of(open_checkpoint(model, options.revision), options)


def files_of(checkpoint: Checkpoint, options: EngineOptions) -> ModelFiles | Checkpoint:
    return checkpoint if is_encoder(checkpoint) else ModelFiles(checkpoint, options.chat_template)


def load_service(
    files: ModelFiles | Checkpoint, options: EngineOptions, progress: Progress
) -> Service | PoolingService:
    if isinstance(files, ModelFiles):
        return (EmbeddingService if is_pooled(files.checkpoint) else Service)(files, options, progress)
    return PoolingService(files, options, progress)


def need_generation(service: Service | PoolingService) -> Service:
    if isinstance(service, PoolingService):
        raise cannot_generate(service)
    return service


def cannot_generate(service: PoolingService) -> RequestError:
    return RequestError(f"{service.name} is a model to {service.task} with, so it cannot write text.")


def need_pooling(service: Service | PoolingService) -> Embedder | Judge:
    if isinstance(service, PoolingService):
        return service
    if isinstance(service, EmbeddingService):
        return service.pooling()
    if service.rerank_prompt is None:
        raise cannot_pool(service)
    return Judge(service, service.rerank_prompt)
