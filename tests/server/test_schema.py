"""A short run of schemathesis. scripts/check-api makes a long one."""

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode

from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.service import Service
from tests.server.running import serving
from tests.support import TINY


@pytest.fixture(scope="module")
def schema():
    """A short context ends the requests that set no limit."""
    with (
        Service(ModelFiles(TINY), EngineOptions(threads=1, max_context=64), Progress(False)) as service,
        serving(service) as server,
    ):
        yield schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/api/chat",
        "/api/generate",
        "/infill",
    ],
)
def test_no_request_is_a_server_error(schema, path):
    operation = schema[path]["POST"]

    @settings(max_examples=15)
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    def check(case):
        assert case.call().status_code in (200, 400)

    check()
