"""A family is one folder, and nothing outside it knows its name."""

import re
from pathlib import Path

import pytest

import outrider
from outrider.models import FAMILIES
from tests.checkpoints import gguf_cases
from tests.support import random_model

PACKAGE = Path(outrider.__file__).parent
FOLDERS = {path.parent.name for path in PACKAGE.glob("models/*/model.py")}


def lines_with(pattern, folder):
    sources = [path for path in folder.rglob("*") if path.suffix in (".py", ".pyi", ".h", ".cpp")]
    assert sources
    lines = (f"{path.name}: {line.strip()}" for path in sources for line in path.read_text().splitlines())
    return [line for line in lines if re.search(pattern, line, re.IGNORECASE)]


@pytest.mark.parametrize(
    "folder",
    ["backends", "cache", "checkpoints", "circuit", "engine", "runner", "speculation", "state", "native"],
)
def test_no_family_is_named_below_the_models(folder):
    names = "|".join({re.match("[a-z]+", name)[0] for name in FOLDERS})
    path = Path(__file__).parents[2] / folder if folder == "native" else PACKAGE / folder
    # Ollama and llama.cpp are programs, and cuGraphInstantiate has no Phi in it.
    found = lines_with(rf"(?!(?<=o)llama|(?<=gra)phi)({names})(?!\.cpp)", path)
    assert [line for line in found if not line.startswith("tokenizer.py: _SENTENCEPIECE")] == []  # GGUF's own word


def test_only_the_models_look_at_model_type():
    found = {line for line in lines_with(r"\bmodel_type\b", PACKAGE) if '"dict_type"' not in line}  # pydantic's word
    written = set(lines_with(r'"model_type": "', PACKAGE / "doctor"))  # into the checkpoints that it makes
    assert found - written == set(lines_with(r"\bmodel_type\b", PACKAGE / "models")) != set()


def test_a_family_imports_no_other():
    for folder in (*FOLDERS, "layers"):
        assert (
            lines_with(rf"outrider\.models(\.| import )({'|'.join(FOLDERS - {folder})})\b", PACKAGE / "models" / folder)
            == []
        )


@pytest.mark.parametrize("field", ["model_types", "gguf_architectures"])
def test_no_name_is_claimed_twice(field):
    names = [name for family in FAMILIES for name in getattr(family, field)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("configs", [random_model.CONFIGS, gguf_cases.CONFIGS], ids=["exactness", "gguf"])
def test_every_family_has_a_test_model(configs):
    tested = {config["model_type"] for config in configs.values()}
    assert len(FAMILIES) == len(FOLDERS)
    assert [list(family.model_types) for family in FAMILIES if not tested & family.model_types.keys()] == []
