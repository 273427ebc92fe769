"""Reads a chat template that the user gives in place of the model's."""

import io
import json
import os
import re
from pathlib import Path

from jinja2 import TemplateSyntaxError

from outrider.checks import shown
from outrider.errors import OptionError
from outrider.text.sandbox import compile_template

_MOST_CHARACTERS = 1 << 20  # a published one has some thousands
_JSON_OBJECT = re.compile(r'\s*\{\s*"\w+"\s*:')


def read_template(path: str | os.PathLike[str]) -> str:
    """A template's source. Unlike a fault in the model's own, one in this is an error at once."""
    subject = f"The chat_template {shown(os.fspath(path))}"
    try:
        with (
            Path(os.path.expanduser(path)).open("rb") as data,  # noqa: PTH111 (Path's can raise)
            io.TextIOWrapper(data, json.detect_encoding(data.peek())) as file,
        ):
            source = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise OptionError(f"{subject} cannot be read: {error.strerror}. Give a Jinja file.") from None
    except UnicodeError:
        raise OptionError(f"{subject} is not UTF-8 text. Give a Jinja file.") from None
    if len(source) > _MOST_CHARACTERS:
        raise OptionError(f"{subject} has over {_MOST_CHARACTERS:,} characters. Give a Jinja file.")
    if _JSON_OBJECT.match(source):  # such as tokenizer_config.json, all of which would be rendered into each prompt
        raise OptionError(f"{subject} is JSON. Give a Jinja file that holds only the template.")
    if "messages" not in source:
        raise OptionError(f"{subject} never reads `messages`. Give a Jinja file.")
    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise OptionError(f"{subject} is broken at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):  # Python's own, on the code that Jinja writes
        raise OptionError(f"{subject} is nested too deeply.") from None
    return source
