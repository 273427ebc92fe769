"""The models of `outrider serve`, where they come and go: several, or one with --idle-minutes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from outrider.cli import output
from outrider.cli.flags import flag_name
from outrider.cli.loading import download, load_any
from outrider.cli.wording import explain
from outrider.errors import OptionError, OutriderError
from outrider.loading import ModelFiles
from outrider.loading.load import open_backend
from outrider.loading.share import with_fixed_budgets
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.catalog import Catalog, Source, Terms
from outrider.server.model_pool import ModelPool
from outrider.server.options import ServerOptions
from outrider.service.opening import open_files
from outrider.sizes import format_size

_IDLE_MINUTES = 30
_FOR_ONE_MODEL = ("revision", "lora", "chat_template", "draft_model", "draft_head", "served_model_name")


@contextmanager
def open_pool(
    models: Sequence[str], options: EngineOptions, settings: ServerOptions, params: SamplingParams
) -> Iterator[ModelPool]:
    """Downloads the models that are named. With no name, it serves those that `outrider list` shows."""
    terms = Terms(with_fixed_budgets(options), params, is_alone=len(models) == 1)
    _check_options(options, settings, is_alone=terms.is_alone)
    open_backend(options)
    sources = {settings.served_model_name or model: _source(model, terms) for model in models}
    catalog = Catalog(terms, sources or None)
    if models:
        _prepare(catalog)
    else:
        output.note("A request's model may be any that `outrider list` shows.")
    if not terms.is_alone:
        output.note(f"Models are loaded as they are asked for, within {format_size(terms.options.memory or 0)}.")
    minutes = _IDLE_MINUTES if settings.idle_minutes is None else settings.idle_minutes
    with closing(ModelPool(catalog, 60 * minutes)) as pool:
        yield pool


def _check_options(options: EngineOptions, settings: ServerOptions, *, is_alone: bool) -> None:
    if settings.replicas or settings.ray_address:
        raise OptionError("Replicas serve one MODEL, and keep it loaded: give just one, and no --idle-minutes.")
    values = vars(options) | vars(settings)
    given = [flag_name(name) for name in _FOR_ONE_MODEL if values.get(name) is not None]
    given += ["--vision with a file"] * (options.vision not in (None, "on", "off"))
    if given and not is_alone:
        raise OptionError(f"{given[0]} is for one model, so give just one MODEL, or start a server for each.")


def _source(model: str, terms: Terms) -> Source:
    """A name that means nothing stops the start. A path may be mended while the server runs."""
    path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111 - leaves an unknown user's name as it is
    is_path = bool(model) and os.path.exists(path)  # noqa: PTH110 - never raises
    if is_path and not terms.is_alone:
        return Source.of_path(model, path)
    files = open_files(model, terms.options)
    if terms.is_alone:
        if isinstance(files, ModelFiles):
            files.prompts.check_early(terms.params)
        load_any(files, terms.options).close()  # so that its drafters are downloaded too, and any fault stops the start
    return Source.of_path(model, path) if is_path else Source.of_download(download(files, terms.options))


def _prepare(catalog: Catalog) -> None:
    """Says what each model will take. One that cannot be loaded stops the start only if all are so."""
    entries, faults = catalog.look().values(), []
    for entry in entries:
        try:
            info = entry.prepare().info
        except OutriderError as error:
            faults.append(error)
            if len(faults) == len(entries):
                raise
            output.note(f"Warning: {entry.name} cannot be loaded. {explain(error)}")
        else:
            if not catalog.terms.is_alone:
                output.note(f"{entry.name}: context {info.max_context:,}, up to {format_size(info.memory_bytes)}")
