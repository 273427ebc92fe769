"""`outrider run`."""

import sys
from typing import Annotated

import typer

from outrider import host
from outrider.cli.answer import AnswerPrinter
from outrider.cli.chat import chat
from outrider.cli.flags import Model, TemplateKwargs, parse_object
from outrider.cli.loading import load
from outrider.cli.reading import argument_text, open_input, read_text
from outrider.errors import OptionError, RequestError
from outrider.loading import ModelFiles, plan_memory
from outrider.media import read_image
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams


def run(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="With none, or -, standard input is read.")
    ] = None,
    *,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system message.")] = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE", help="A PNG, JPEG, WebP or GIF file to ask about. May repeat."),
    ] = None,
    chat_template_kwargs: TemplateKwargs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Answer a prompt, or open a chat on a terminal. The answer goes to stdout, reasoning and statistics to stderr."""
    if raw and (system is not None or chat_template_kwargs is not None):
        raise OptionError("--raw skips the chat template, so it cannot go with --system or --chat-template-kwargs.")
    if raw and images:
        raise OptionError("--raw skips the chat template, which an --image needs.")
    printer = AnswerPrinter(
        params=params,
        is_raw=raw,
        system=None if system is None else argument_text("--system", system),
        template_kwargs=parse_object("chat_template_kwargs", chat_template_kwargs),
        as_json=as_json,
        images=[read_image("--image", path) for path in images or ()],
    )
    is_chat = prompt is None and _is_terminal()
    files = ModelFiles(model, options.chat_template, options.revision)
    plan = plan_memory(files, options)
    files.prompts.check_early(params)
    # A chat's first message is not known yet, but any will show whether the template and system message are usable.
    question = printer.question("Hi" if is_chat else _read_prompt(prompt, is_raw=raw))
    with plan.tokenizing() as most_tokens:
        checked = files.prompts.build(question, most_tokens)
    plan.check_length(checked.token_ids, room_for_output=1)
    with load(files, options) as service:
        if is_chat:
            chat(service, printer, images or ())
        else:
            printer.answer(service, checked, [])


def _is_terminal() -> bool:
    return sys.stdin is not None and host.is_terminal(sys.stdin)


def _read_prompt(argument: str | None, *, is_raw: bool) -> str:
    if argument is None or argument == "-":
        with open_input("-") as file:
            text = read_text(file, "Standard input")
        if not is_raw:  # the newline that `echo` adds is no part of a message
            text = text.rstrip("\r\n")
    else:
        text = argument_text("The prompt", argument)
    if not (text if is_raw else text.strip()):
        raise RequestError("The prompt is empty. Give one after MODEL, or on standard input.")
    return text
