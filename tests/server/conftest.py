import pytest

from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service import GenerationRequest, Service
from tests.server.running import serving
from tests.support import TINY
from tests.support.chats import chat_prompt
from tests.support.pictures import SMOLVLM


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
        source = prompt if isinstance(prompt, str) else chat_prompt(service.prompts, prompt, **how)
        return service.submit(GenerationRequest([source], params))[0].result()

    return run


@pytest.fixture(scope="package")
def seer():
    """A published model that sees. An image is one tile, where by default it would be up to 17."""
    options = EngineOptions(threads=1, weights="q8", max_context=2048, max_image_tokens=64)
    with Service(ModelFiles(SMOLVLM), options, Progress(False)) as service:
        yield service


@pytest.fixture(scope="package")
def seeing(seer):
    with serving(seer, params=SamplingParams(temperature=0, max_tokens=24)) as clients:
        yield clients


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from tests.server.browsing import CHROMIUM

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    from tests.server.browsing import opened

    with opened(browser, server) as page:
        yield page
