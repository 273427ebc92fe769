import pytest

from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.service import Service
from tests.server.running import serving
from tests.support import TINY
from tests.support.chats import prepare_chat


@pytest.fixture(scope="package")
def service():
    options = EngineOptions(threads=1, draft_tokens=3, cache_memory="64M", prefill_chunk=128)
    with Service(ModelFiles(TINY), options, Progress(False)) as service:
        yield service


@pytest.fixture(scope="package")
def server(service):
    with serving(service) as clients:
        yield clients


@pytest.fixture(scope="package")
def library(service):
    """The same engine, with no HTTP."""

    def run(prompt, params, **how):
        if isinstance(prompt, str):
            request = service.prepare(service.prompts.from_raw(prompt), params)
        else:
            request = prepare_chat(service, prompt, params, **how)
        return service.start([request])[0].result()

    return run
