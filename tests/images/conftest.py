from functools import cache

import pytest

from tests.checkpoints.conftest import hub  # noqa: F401
from tests.images.cases import write_checkpoint


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the checkpoint folder of a case."""
    return cache(lambda case: write_checkpoint(tmp_path_factory.mktemp(case), case))
