"""`outrider train-head`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli.flags import Model, TemplateKwargs, parse_object
from outrider.cli.train_prompts import encode_prompts, read_prompt_lines
from outrider.errors import OptionError, OutriderError
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.training.options import TrainingOptions
from outrider.training.prompts import GivenPrompts, InventedPrompts
from outrider.training.workspace import Workspace

if TYPE_CHECKING:
    from outrider.training.run import Run


def train_head(
    model: Model,
    *,
    out: Annotated[str, typer.Option(metavar="FOLDER", help="Where the head goes. An unfinished run there resumes.")],
    prompt_file: Annotated[
        str | None,
        typer.Option(
            "--prompts",
            metavar="FILE",
            help="A prompt per line, as text or as in `batch`. Else the model invents them.",
        ),
    ] = None,
    chat_template_kwargs: TemplateKwargs = None,
    options: TrainingOptions,
) -> None:
    """Train a draft head for a model, on text that it writes itself. Use the head with --draft-head."""
    from outrider.cli.train_display import watching, write_report  # slow to import

    if not out:
        raise OptionError("--out must name a folder.")
    template_kwargs = parse_object("chat_template_kwargs", chat_template_kwargs)
    lines = [] if prompt_file is None else read_prompt_lines(prompt_file)
    try:
        with Workspace(Path(os.path.expanduser(out)), overwrite=options.overwrite) as workspace:  # noqa: PTH111
            run_type = _import_run()
            with Progress().bar("Downloading", in_bytes=True) as on_download:
                files = ModelFiles(model)
                plan, prompts = plan_memory(files, options.engine), files.prompts
                source: GivenPrompts | InventedPrompts
                if prompt_file is None:
                    source = InventedPrompts(prompts, template_kwargs, options.seed)
                else:
                    encoded = encode_prompts(prompt_file, lines, prompts, plan, template_kwargs)
                    source = GivenPrompts(encoded, options.seed, origin=[[line for _, line in lines], template_kwargs])
                run = run_type(files, plan, source, workspace, options)
                files.checkpoint.open_tensors((), on_download).close()  # downloads, under the bar
            with watching() as observer:
                report = run.run(observer)
    except OSError as error:
        raise OutriderError(f"Cannot write to {out}: {error.strerror}. Once it can, this command resumes.") from None
    write_report(report, model, out)


def _import_run() -> "type[Run]":
    try:
        from outrider.training.run import Run
    except ImportError as error:
        raise OutriderError(
            f"Training needs torch and safetensors, which cannot be imported ({error}). Install them, or the extra: "
            "pip install '.[torch]'."
        ) from None
    return Run
