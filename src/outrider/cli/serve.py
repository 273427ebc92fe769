"""`outrider serve`. FastAPI and Ray are slow to import, so that waits until they are needed."""

import dataclasses
import math
import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from outrider import host
from outrider.checkpoints import Checkpoint
from outrider.cli import output
from outrider.cli.flags import TemplateKwargs, parse_object
from outrider.cli.loading import load_any
from outrider.errors import OptionError
from outrider.loading import ModelFiles, plan_memory
from outrider.loading.card import ModelCard, read_card
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.options import ServerOptions
from outrider.service.opening import open_files

if TYPE_CHECKING:
    from outrider.server.served import ServedModels

_STDERR = 2
_Models = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL",
        help="One model, which answers to any name. With several, or none (all that `outrider list` shows), "
        "a request's model chooses.",
        show_default=False,
    ),
]


def serve(
    models: _Models = None,
    *,
    chat_template_kwargs: TemplateKwargs = None,
    settings: ServerOptions,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs, and a chat page; or a model's embeddings or reranking.

    Sampling options are defaults for what a request leaves unset, and --max-tokens is a cap.
    """
    from outrider.server.defaults import Defaults
    from outrider.server.listener import Server, bind, is_private, url_of
    from outrider.server.logs import logging_to

    defaults = Defaults(parse_object("chat_template_kwargs", chat_template_kwargs) or {}, params)
    if settings.api_key is None:
        settings = dataclasses.replace(settings, api_key=os.environ.get("OUTRIDER_API_KEY"))
    opening = _open_models(list(dict.fromkeys(models or ())), options, settings, params)
    with bind(settings) as listener, ExitStack() as log, opening as served:
        server = Server(listener, served, settings, defaults)
        if settings.api_key is None and not is_private(listener):
            output.note("Warning: anyone who can reach this machine can use the server. Set --api-key.")
        for number in host.STOP_SIGNALS:  # also before and after uvicorn's own turn
            signal.signal(number, server.handle_exit)
        output.note(f"Serving on {url_of(listener)}")
        # It lasts until the engine has closed, which may warn.
        log.enter_context(logging_to(_STDERR, output.LogFormatter("%(asctime)s %(message)s", "%H:%M:%S")))
        server.serve_until_stopped()
    if server.was_interrupted:
        raise typer.Exit(128 + signal.SIGINT)


def _open_models(
    models: list[str], options: EngineOptions, settings: ServerOptions, params: SamplingParams
) -> AbstractContextManager["ServedModels"]:
    if len(models) == 1 and settings.idle_minutes in (None, math.inf):
        open_one = _replicas if settings.replicas or settings.ray_address else _one_engine
        return open_one(models[0], options, settings, params)
    from outrider.cli.serve_several import open_pool

    return open_pool(models, options, settings, params)


def _open(model: str, options: EngineOptions, params: SamplingParams) -> ModelFiles | Checkpoint:
    files = open_files(model, options)
    if isinstance(files, ModelFiles):
        files.prompts.check_early(params)  # or a bad default would fail every request
    return files


@contextmanager
def _one_engine(
    model: str, options: EngineOptions, settings: ServerOptions, params: SamplingParams
) -> Iterator["ServedModels"]:
    from outrider.server.pooling_worker import open_worker
    from outrider.server.served import OneModel

    files = _open(model, options, params)
    with closing(open_worker(load_any(files, options))) as worker:
        yield OneModel(worker, settings.served_model_name, read_card(files))


@contextmanager
def _replicas(
    model: str, options: EngineOptions, settings: ServerOptions, params: SamplingParams
) -> Iterator["ServedModels"]:
    if not options.is_on_cpu:  # Ray would give them no GPU, and their budgets would come from the host's memory
        raise OptionError(f"Replicas run only on the CPU, not with --device {options.device}. Start a server per GPU.")
    if not find_spec("ray"):
        raise OptionError('Replicas need Ray Serve. In the source folder, run: pip install ".[cluster]"')
    from outrider.server import local_ray
    from outrider.server.served import OneModel

    files = None
    if settings.ray_address is None:
        if isinstance(files := _open(model, options, params), ModelFiles):
            plan_memory(files, options)  # finds most mistakes before Ray starts
        local_ray.prepare_environment()
    from outrider.server.cluster import open_cluster

    with open_cluster(model, options, settings.replicas or 1, settings.ray_address) as cluster:
        for index, summary in enumerate(cluster.summaries):
            output.note(f"Replica {index}: {summary}")
        yield OneModel(cluster, settings.served_model_name, read_card(files) if files else ModelCard())
