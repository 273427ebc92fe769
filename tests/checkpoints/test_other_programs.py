"""Models that Ollama or LM Studio downloaded run from where they are."""

import hashlib
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from outrider import LLM, SamplingParams
from outrider.errors import CheckpointError
from outrider.models import open_checkpoint
from tests.checkpoints.fake_hub import REPO
from tests.checkpoints.gguf_cases import TOKENS
from tests.checkpoints.ollama_cases import PARAMETERS, STORE, blob_of, manifest_of
from tests.checkpoints.test_names import mark_of

MODEL = "qwen35:0.24.0"


@pytest.fixture
def store(hub, tmp_path):
    return shutil.copytree(STORE, tmp_path / "home/.ollama/models")


def add_model(store, path, **layers):
    listed = []
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    write(store / "manifests" / path, json.dumps({"layers": listed}).encode())


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def test_a_name_is_the_blob_with_the_modelfiles_sampling(hub, store):
    def tokens(model, **sampling):
        with LLM(model, threads=1, max_context=256) as llm:
            return llm.generate([TOKENS], SamplingParams(seed=1, max_tokens=40, ignore_eos=True, **sampling))[
                0
            ].token_ids

    before = sorted(store.rglob("*"))
    sampling = {name.replace("repeat", "repetition"): value for name, value in PARAMETERS.items()}
    assert tokens(MODEL) == tokens(blob_of(MODEL), **sampling) != tokens(blob_of(MODEL))
    assert (hub.requests, sorted(store.rglob("*"))) == ([], before)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("registry.ollama.ai/library/m3.5/latest", ["m3.5", "M3.5:Latest", "library/m3.5", "ollama.com/library/m3.5"]),
        ("registry.ollama.ai/library/m/9b-q4_K_M", ["m:9b-q4_k_m", "https://ollama.com/library/m:9b-q4_K_M"]),
        ("registry.ollama.ai/user/m/9b", ["user/m:9b", "registry.ollama.ai/user/m:9b"]),
        ("localhost:5000/team/m/latest", ["localhost:5000/team/m", "http://localhost:5000/team/m:latest"]),
        (f"hf.co/{REPO}/Q4_K_M", [f"hf.co/{REPO}:Q4_K_M", f"{REPO}:q4_k_m"]),
        (f"huggingface.co/{REPO}/Q4_K_M", [f"hf.co/{REPO}:Q4_K_M"]),
    ],
)
def test_names_as_ollama_reads_them(hub, store, marked, path, names):
    add_model(store, path, model=marked(1))
    assert [mark_of(name) for name in names] == [1] * len(names)
    assert hub.requests == []


def test_the_services_store_and_a_chosen_one(hub, store, tmp_path, monkeypatch):
    store.rename(tmp_path / "service")
    assert open_checkpoint(MODEL).folder == tmp_path / "service/blobs"
    monkeypatch.setenv("OLLAMA_MODELS", f' "{STORE}" ')
    assert open_checkpoint(MODEL).folder == STORE / "blobs"
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "empty"))
    with pytest.raises(CheckpointError, match=r"finds no model in .*empty\. OLLAMA_MODELS"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("name", ["qwen35", "qwen35:9b", "https://ollama.com/library/qwen35"])
def test_a_name_that_ollama_lacks_lists_what_it_has(store, name):
    with pytest.raises(CheckpointError, match=r"`ollama pull` first.* finds only qwen35.*0\.24\.0, llama:0\.24\.0"):
        open_checkpoint(name)


def test_a_manifests_path_or_a_revision_is_explained(store):
    with pytest.raises(CheckpointError, match=f"manifest of Ollama's, not a model. Give the model's name, {MODEL}"):
        open_checkpoint(manifest_of(MODEL, store))
    with pytest.raises(CheckpointError, match=f"Ollama has {MODEL}, but only a Hugging Face repo has a revision"):
        open_checkpoint(MODEL, "main")


def test_a_parameter_out_of_range_is_ignored_with_a_warning(store, caplog):
    add_model(store, "registry.ollama.ai/library/m/latest", model=blob_of(MODEL).read_bytes(), params=b'{"top_p": 0}')
    LLM("m", threads=1, max_context=256).close()
    [warning] = caplog.messages
    assert warning.startswith("Ignoring one of the model's sampling defaults: top_p must be")


def test_a_repo_that_is_downloaded_or_spelled_out_keeps_its_name(hub, store, marked):
    add_model(store, f"registry.ollama.ai/{REPO}/latest", model=marked(1))
    assert [mark_of(REPO), mark_of(f"hf.co/{REPO}"), mark_of(REPO)] == [1, 5, 5]
    assert mark_of(f"registry.ollama.ai/{REPO}") == 1


def test_ollamas_copy_of_a_hub_file_is_that_file_and_no_more(hub, store, marked):
    hub.files = {"m-Q4_K_M.gguf": marked(2)}
    add_model(store, f"hf.co/{REPO}/latest", model=marked(1), params=b'{"top_k": 9}')
    assert (mark_of(f"hf.co/{REPO}"), hub.downloads) == (1, [])
    (store / "blobs" / f"sha256-{hashlib.sha256(marked(1)).hexdigest()}").unlink()
    assert mark_of(f"hf.co/{REPO}") == 2


def test_what_a_modelfile_has_in_vain_is_told(store, marked, caplog):
    add_model(store, "registry.ollama.ai/library/a/latest", model=blob_of(MODEL).read_bytes(), template=b"t")
    add_model(store, "registry.ollama.ai/library/b/latest", model=marked(1), template=b"t", system=b"s")
    open_checkpoint("a")
    open_checkpoint("b")
    [notice] = caplog.messages
    assert "SYSTEM and TEMPLATE in the Modelfile of b. The file has no Jinja template" in notice


@pytest.mark.parametrize(
    ("layers", "fault"),
    [
        ({"adapter": b"a"}, "has an ADAPTER"),
        ({"model": None, "tensor": b"t"}, "no GGUF file for m"),
        ({"model": b"GGUF\3\0\0\0"}, "is truncated"),
        ({"params": b"{"}, "not valid JSON"),
    ],
)
def test_models_that_cannot_run(store, marked, layers, fault):
    layers = {kind: content for kind, content in ({"model": marked(1)} | layers).items() if content}
    add_model(store, "registry.ollama.ai/library/m/latest", **layers)
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint("m")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("", "not valid JSON"),
        ('{"layers": null}', "cloud model"),
        ('{"layers": 3}', "is damaged"),
        ('{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../x"}]}', "is damaged"),
        (json.dumps({"layers": [{"mediaType": "model", "digest": "sha256:" + "0" * 64}]}), "Pull it again"),
    ],
)
def test_a_damaged_manifest(store, content, fault):
    manifest_of(MODEL, store).write_text(content)
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint(MODEL)


@pytest.fixture(params=["usual", "old", "pointer", "setting"])
def studio(request, hub, tmp_path):
    """The repo's folder, in each place where LM Studio may have it."""
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    if request.param == "pointer":
        write(home / ".lmstudio-home-pointer", f"{elsewhere}\n".encode())
    if request.param == "setting":
        write(home / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(elsewhere / "models")}).encode())
    root = {"usual": home / ".lmstudio", "old": home / ".cache/lm-studio"}.get(request.param, elsewhere)
    return root / "models" / REPO


def test_lm_studios_files_run_by_their_repos_name_or_their_folder(hub, studio, marked, caplog):
    hub.files = {"m-Q4_K_M.gguf": marked(1), "m-UD-Q6_K.gguf": marked(2)}
    write(studio / "m-UD-Q6_K.gguf", marked(3))
    for neighbour in ("mmproj-m-F16.gguf", "config.json", "downloading_m-Q4_K_M.gguf.part"):
        write(studio / neighbour, b"{}")
    assert (mark_of(f"{REPO}:UD-Q6_K"), mark_of(studio), hub.requests) == (3, 3, [])
    assert caplog.messages == [f"For {REPO}:UD-Q6_K, Outrider takes {studio / 'm-UD-Q6_K.gguf'}."]
    assert (mark_of(f"{REPO}:Q6_K"), mark_of(REPO), hub.downloads) == (3, 3, [])
    assert [mark_of(f"{REPO}:Q4_K_M"), mark_of(REPO), mark_of(f"{REPO}:UD-Q6_K", "main")] == [1, 1, 2]


def test_lm_studios_own_imports_need_no_repo(hub, studio, marked, monkeypatch):
    write(studio.with_name("mine") / "m.gguf", marked(3))
    assert mark_of("owner/mine") == 3
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mark_of("owner/mine") == 3


@pytest.mark.parametrize("settings", [b"{", b'{"downloadsFolder": 3}', b'{"downloadsFolder": "a\\u0000"}'])
def test_broken_settings_or_half_a_split_model_stop_no_download(hub, marked, tmp_path, settings):
    hub.files = {"m-Q8_0.gguf": marked(1)}
    write(tmp_path / "home/.lmstudio/settings.json", settings)
    write(tmp_path / "home/.lmstudio/models" / REPO / "m-Q8_0-00001-of-00002.gguf", b"x")
    assert mark_of(f"{REPO}:Q8_0") == 1
    assert huggingface_hub.try_to_load_from_cache(REPO, "m-Q8_0.gguf", revision=hub.commit)
