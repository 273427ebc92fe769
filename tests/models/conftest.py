import os
from functools import partial
from pathlib import Path

import pytest

from tests.support.oracle import load_reference


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Gives a case's checkpoint and transformers' results, by its name."""
    cache = os.environ.get("OUTRIDER_ORACLE_CACHE") or tmp_path_factory.mktemp("oracle")
    return partial(load_reference, cache=Path(cache))


@pytest.fixture(scope="session")
def prose():
    """The text that quantisation is measured on. It is test data, and not this project's licence."""
    return (Path(__file__).parent / "gpl-3.txt").read_text()
