import pytest
from hypothesis import HealthCheck, settings

from outrider.backends.native._native import usable_isas
from tests.support.random_model import CONFIGS, write_random_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(params=usable_isas())
def isa(request, monkeypatch):
    """Runs a test on every kernel set that this processor has."""
    monkeypatch.setenv("OUTRIDER_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def random_models(tmp_path_factory):
    """A checkpoint folder for each family."""
    return {family: write_random_model(tmp_path_factory.mktemp(family), family) for family in CONFIGS}


@pytest.fixture(params=list(CONFIGS))
def random_model(request, random_models):
    return random_models[request.param]
