import dataclasses
import os
import re
from collections.abc import Callable

import pytest
import typer

from outrider.checks import Options, flag, option
from outrider.cli.flags import flag_name, with_flags
from outrider.errors import OptionError
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams


def parse(group, *args):
    seen = []

    def command(*, values: group):
        seen.append(values)

    app = typer.Typer()
    app.command()(with_flags(command))
    typer.main.get_command(app).main(list(args), standalone_mode=False)
    return seen[0]


def as_given(name, value):
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Later(Options):
    drafter: str | Callable[[], int] = option("auto", as_given, "[/not markup]")
    folder: str | os.PathLike[str] | None = option(None, as_given, "")
    salt: str | None = option(None, as_given, "")
    size: int | str | None = option(None, as_given, "")
    cached: bool = option(True, flag, "")


def test_a_new_field_gets_a_flag_that_suits_its_type():
    args = "--drafter", "7", "--folder", "7", "--salt", "007", "--size", "8G", "--no-cached"
    assert parse(Later, *args) == Later(drafter="7", folder="7", salt="007", size="8G", cached=False)
    assert parse(Later) == Later()


def test_help_text_is_not_read_as_markup(capsys):
    with pytest.raises(IndexError):  # the command did not run
        parse(Later, "--help")
    assert "[/not markup]" in capsys.readouterr().out


def test_sampling_flags():
    args = "--stop", "a,b", "--stop", "1", "--logit-bias", '{"5": 2}', "--logit-bias", "6=-inf", "--ignore-eos"
    assert parse(SamplingParams, *args, "--seed", str(2**64 - 1), "--temperature", "0") == SamplingParams(
        stop=["a,b", "1"], logit_bias={5: 2, 6: float("-inf")}, ignore_eos=True, seed=2**64 - 1, temperature=0
    )


@pytest.mark.parametrize("text", ["8GiB", "8g", str(8 << 30)])
def test_memory_takes_units(text):
    assert parse(EngineOptions, "--memory", text).memory == 8 << 30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_may_be_a_file(tmp_path, encoding):
    path = tmp_path / "a=b.json"
    path.write_text('\r\n{\r\n  "const": "Zürich"\r\n}', encoding)
    for text in (str(path), f"@{path}", '{"const": "Zürich"}', "const=Zürich"):
        assert parse(SamplingParams, "--json-schema", text).json_schema == {"const": "Zürich"}


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("{", "Invalid JSON"), ("[]", "does not have")])
def test_a_bad_schema_file_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "schema.json").write_text(content)
    with pytest.raises(OptionError, match=f"--json-schema must be a JSON object.*{cause}"):
        parse(SamplingParams, "--json-schema", str(tmp_path / "schema.json"))


@pytest.mark.parametrize("command", [[], ["run"], ["serve"], ["launch"], ["cache", "prune"]])
def test_help_names_no_python_type(cli, command):
    out = cli(*command, "--help").out
    assert "--help" in out
    assert not re.search(r"(?i)bool|<(str|int|float|list|path)\b", out)


def test_help_lists_every_field(cli):
    status, out, _ = cli("run", "--help")
    assert status == 0
    for field in (*dataclasses.fields(EngineOptions), *dataclasses.fields(SamplingParams)):
        assert flag_name(field.name) in out
