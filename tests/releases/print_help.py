"""Prints the help of every command as JSON. One process reads them all, since a start takes seconds."""

import io
import json
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress


def read_page(*command):
    """The rows of a command's help, each with its panel's title, and the pages of its subcommands."""
    sys.argv = ["outrider", *command, "--help"]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as output, suppress(SystemExit):
        runpy.run_module("outrider", run_name="__main__")
    output.seek(0)
    page, panel = {"rows": [], "commands": {}}, None
    for line in re.sub(r"\x1b\[[\d;]*m", "", output.read()).splitlines():
        if title := re.match(r"[╭┌]─ (.+?) ─", line):
            panel = title[1]
        elif line.startswith("│") and panel == "Commands":
            name = line.split()[1]
            page["commands"][name] = read_page(*command, name)
        elif line.startswith("│"):
            page["rows"].append([panel, line.strip("│ ")])
    return page


if __name__ == "__main__":
    print(json.dumps(read_page()))
