from functools import cache

import pytest

from tests.checkpoints.gguf_cases import CONFIGS, write_checkpoint


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives the checkpoint folder of a GGUF case."""
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), CONFIGS[name]))
