import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from outrider.backends.native._native import usable_isas
from tests.support.random_model import CONFIGS, KERNEL_FAMILIES, write_random_model

os.environ["OUTRIDER_WEIGHT_CACHE"] = "off"  # keeps tests, and the processes that they start, out of the user's cache
# Test processes share the cores, where a library's thread that spins takes the core from the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OUTRIDER_KERNEL_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/kernels"))
logging.getLogger("outrider.backends.native.builds").disabled = True  # the tests force spare kernel sets on purpose
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A family that brings no kernel of its own meets one kernel set and one format of weights, not every pair."""

    def repeats_another(params):
        if params.get("random_model", KERNEL_FAMILIES[0]) in KERNEL_FAMILIES or "isa" not in params:
            return False
        return params["isa"] != usable_isas()[0] or params.get("formats", ["q4"])[0] != "q4"

    items[:] = [item for item in items if not (hasattr(item, "callspec") and repeats_another(item.callspec.params))]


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
