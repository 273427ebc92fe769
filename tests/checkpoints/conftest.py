from functools import cache

import pytest
from huggingface_hub import constants

from outrider.checkpoints import ollama
from tests.checkpoints.fake_hub import FakeHub
from tests.checkpoints.gguf_cases import CONFIGS, convert, write_checkpoint, write_gguf
from tests.support.systems import set_home


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives the checkpoint folder of a GGUF case."""
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), CONFIGS[name]))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub, for a user who has no model yet, of any program."""
    set_home(monkeypatch, tmp_path / "home")
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "_SERVICE_STORE", tmp_path / "service")
    server = FakeHub()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def marked(source, tmp_path_factory):
    """Gives the bytes of a GGUF model that can be told from others by its top_k."""
    file, (keys, tensors) = tmp_path_factory.mktemp("marked") / "model.gguf", convert(source("qwen2"))
    return cache(lambda mark: write_gguf(file, keys | {"general.sampling.top_k": mark}, tensors).read_bytes())
