import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from outrider.errors import CheckpointError
from outrider.models import open_checkpoint
from tests.support import TINY
from tests.support.systems import set_home


def test_the_fixture_reads_as_safetensors_reads_it():
    checkpoint = open_checkpoint(TINY)
    assert checkpoint.config["model_type"] == "qwen3_5"
    assert checkpoint.generation_config == {}
    assert checkpoint.read_json("absent.json") is None
    assert checkpoint.read_text("absent.txt") is None
    expected = load_file(TINY / "model.safetensors")
    with checkpoint.open_tensors() as store:
        assert set(store.names) == set(expected)
        assert all(np.array_equal(store.read(name), tensor.float().numpy()) for name, tensor in expected.items())


def test_a_folder_needs_no_heavy_import():
    code = (
        "import sys, outrider.models; outrider.models.open_checkpoint(sys.argv[1]).open_tensors().close();"
        "print({'gguf', 'huggingface_hub', 'safetensors', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, TINY], text=True).strip() == "set()"


def test_home_folder_bom_and_crlf(tmp_path, monkeypatch):
    set_home(monkeypatch, tmp_path)
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}')
    checkpoint = open_checkpoint("~")
    assert checkpoint.config == {"a": 1}
    assert checkpoint.read_text("config.json") == '{\n"a": 1\n}'


@pytest.mark.parametrize(
    ("filename", "content", "fault"),
    [
        ("config.json", b'{"a": ', "not valid JSON.*line 1"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("generation_config.json", b"[]", "must hold a JSON object"),
        ("config.json", b"\xff\xfe{\0}\0", "not UTF-8"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=["cut", "deep", "list", "utf-16", "lfs"],
)
def test_damaged_json(tmp_path, filename, content, fault):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"/{filename} .*{fault}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("", "checkpoint folder or a Hugging Face repo id"),
        (None, "checkpoint folder or a Hugging Face repo id"),
        ("./absent", "does not exist"),
        ("a/b/c", "does not exist"),
        ("C:/absent/model", "does not exist"),  # not the repo C, with a tag
        (r"C:\absent\model.gguf", "does not exist"),
        (Path("owner/model"), "does not exist"),
        ("x" * 5000, "Cannot open"),
        ("empty", "has no config.json"),
        ("weights.safetensors", "is a file"),
        ("model.gguf", "model.gguf is truncated"),
        (".", "model.gguf is truncated"),
        ("absent.gguf", "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_names_that_are_no_model(tmp_path, monkeypatch, model, fault):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "weights.safetensors").touch()
    (tmp_path / "model.gguf").touch()
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint(model)
