import subprocess
import sys

import pytest

from tests.support import TINY


@pytest.fixture
def folder(cli, tmp_path):
    for word in ("import ", "return "):
        cli("run", TINY, word * 40, "--max-tokens", 1, "--cache-dir", tmp_path / "cache")
    (tmp_path / "cache/notes.txt").write_text("mine")
    return tmp_path / "cache"


def total(cli, folder):
    return cli("cache", "info", folder, "--json").objects[0]["total_bytes"]


def test_a_second_run_reports_its_cached_tokens(cli, folder):
    assert " cached)" in cli("run", TINY, "import " * 40, "--max-tokens", 1, "--cache-dir", folder).err


def test_info_prune_and_clear(cli, folder):
    size = sum(path.stat().st_size for path in folder.glob("*v1-*/**/*") if path.is_file())
    assert total(cli, folder) == size > 0
    assert cli("cache", "info", folder).out.count("v1-") == 3
    first, _, _ = cli("cache", "info", folder, "--json").objects[0]["shelves"]
    assert (first["name"][:10], first["blocks"], first["points"]) == ("memory-v1-", 0, 0)
    assert list(first) == ["name", "bytes", "blocks", "points", "used_at"]
    assert cli("cache", "prune", folder).out.startswith("Freed 0 B")
    assert cli("cache", "prune", folder, "--cache-disk-limit", size // 2).status == 0
    assert 0 < total(cli, folder) <= size // 2
    assert cli("cache", "clear", folder).status == 0
    assert {path.name for path in folder.iterdir()} == {"notes.txt", "outrider-usage"}


@pytest.mark.parametrize("action", ["info", "prune", "clear"])
def test_a_folder_that_is_no_cache(cli, tmp_path, action):
    (tmp_path / "other").mkdir()
    assert cli("cache", action, tmp_path / "other").status == 0
    assert not list((tmp_path / "other").iterdir())
    status, _, error = cli("cache", action, tmp_path / "absent")
    assert (status, "is not a folder" in error) == (2, True)


def test_a_warning_names_a_folder_without_its_escape_codes():
    code = "import logging; from outrider.cli.app import execute; execute(['--version']); "
    code += "logging.getLogger('outrider').warning('The disk cache in %s is full', 'a\\x1b[2J')"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stderr == "The disk cache in a\\x1b[2J is full\n"
