"""How a tower is found, and how it gets its memory."""

import json
import shutil

import huggingface_hub
import pytest

from outrider import LLM, SamplingParams
from outrider.errors import CheckpointError, OptionError, RequestError
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.checkpoints.fake_hub import REPO
from tests.checkpoints.test_other_programs import add_model
from tests.images.cases import CHAT, ORACLE, write_llama_gguf
from tests.support.published import PUBLISHED

PARAMS = SamplingParams(temperature=0, max_tokens=4)
SMALL = {"threads": 1, "memory": "1GiB"}
OWN, FOREIGN = (ORACLE / f"mmproj-{case}.gguf" for case in ("smolvlm", "qwen35"))


def plan(model, **options):
    return plan_memory(ModelFiles(model), EngineOptions(**{"memory": "1GiB"} | options))


def tower_file(model, **options):
    return plan(model, **options).vision.files.checkpoint.name


def answer(model, **options):
    with LLM(model, **SMALL | options) as llm:
        return llm.chat(CHAT, PARAMS).token_ids


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The bytes of a text model that SmolVLM's tower fits."""
    return write_llama_gguf(tmp_path_factory.mktemp("llama")).read_bytes()


@pytest.fixture
def model(llama, tmp_path):
    (tmp_path / "Smol-Tuned-Q8_0.gguf").write_bytes(llama)
    return tmp_path / "Smol-Tuned-Q8_0.gguf"


@pytest.fixture(params=["Qwen3.5-0.8B", "Gemma-4-26B-A4B"])
def published(request, tmp_path):
    text = PUBLISHED[request.param][0]
    if "Gemma" in request.param:
        text = text | {"use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 1152, "num_hidden_layers": 27, "depth": 27, "intermediate_size": 4304}
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_tower_costs_a_text_model_no_context_and_no_residence(published):
    weights_bytes = plan(published, memory="1TiB", vision="off").target.layout.weights_bytes
    has_tower = set()
    for spare in (400 << 20, 2 << 30, 1 << 40):
        text, both = (plan(published, memory=weights_bytes + spare, vision=vision) for vision in ("off", None))
        assert both.fits
        assert (both.mapped_bytes, both.drafter_names) == (text.mapped_bytes, text.drafter_names)
        for name in ("max_context", "max_seqs", "prefill_chunk", "max_draft_tokens"):
            assert getattr(both.capacity, name) == getattr(text.capacity, name)
        assert both.capacity.kv_blocks * 32 >= both.capacity.max_context
        is_counted = {"vision_weights", "vision_scratch"} <= {item.name for item in both.items}
        assert is_counted or (both.lacks_tower_room and "turn vision on" in both.vision)
        has_tower.add(is_counted)
    assert has_tower == {True, False}


def test_a_tower_that_is_asked_for_takes_its_room(published):
    weights_bytes = plan(published, memory="1TiB", vision="off").target.layout.weights_bytes
    wanted = plan(published, memory=weights_bytes + (1500 << 20), vision="on")
    assert wanted.fits
    assert wanted.vision.processor.max_tokens >= 256


def test_the_limit_on_an_image(seeing):
    assert plan(seeing("qwen35")).vision.processor.max_tokens == 64
    assert plan(seeing("qwen35"), max_image_tokens=500).vision.processor.max_tokens == 500
    assert plan(seeing("smolvlm"), max_image_tokens=79).vision.processor.max_tokens == 16
    with pytest.raises(OptionError, match="max_image_tokens is 15, but this model's images take 16"):
        plan(seeing("smolvlm"), max_image_tokens=15)


def test_a_photo_is_scaled_down_to_fit_a_short_context(published):
    limits = [plan(published, memory="1TiB", max_context=n).vision.processor.max_tokens for n in (8192, 32_768)]
    assert limits == ([280, 280] if "Gemma" in ModelFiles(published).circuit.family else [4096, 16_384])


def test_why_a_model_sees_nothing(seeing, model):
    for files, options, reason in [
        (seeing("qwen35"), {"vision": False}, "vision is off"),
        (model, {}, "no mmproj file"),
    ]:
        with pytest.raises(RequestError, match=f"cannot see images: {reason}"):
            answer(files, **options)
    with pytest.raises(OptionError, match=r"vision is given, but .* no mmproj file"):
        plan(model, vision="on")
    with pytest.raises(CheckpointError, match="there is no file"):
        plan(model, vision="absent.gguf")
    for other in (FOREIGN, model):
        with pytest.raises(CheckpointError, match="is for another model"):
            plan(model, vision=other)


def test_a_faulty_tower_stops_only_images(seeing, model, tmp_path):
    folder = shutil.copytree(seeing("qwen35"), tmp_path / "copy")
    (folder / "preprocessor_config.json").write_text('{"image_std": [1, 0, 1]}')
    (tmp_path / "mmproj.gguf").write_bytes(OWN.read_bytes()[:-100])
    for files, fault in ((folder, "image_std is"), (model, "is truncated")):
        with LLM(files, **SMALL) as llm:
            assert llm.generate("Hi", PARAMS)[0].token_ids
            with pytest.raises(RequestError, match=fault):
                llm.chat(CHAT, PARAMS)
        with pytest.raises(CheckpointError, match=fault):
            plan(files, vision="on")


def test_the_mmproj_file_that_fits_and_is_named_most_alike_is_taken(model):
    shutil.copy(FOREIGN, model.with_name("mmproj-Smol-Tuned-f16.gguf"))
    for name in ("mmproj-Smol-Q8_0.gguf", "mmproj-Smol-f16.gguf", "Smol-Tuned.mmproj-f32.gguf"):
        shutil.copy(OWN, model.with_name(name))
        assert tower_file(model) == str(model.with_name(name))
    assert answer(model) == answer(model.parent) == answer(model, vision=OWN)


def test_an_mmproj_file_that_names_another_size_is_not_taken(model):
    model = model.rename(model.with_name("Smol-1.7B-Q8_0.gguf"))
    other = shutil.copy(OWN, model.with_name("mmproj-Smol-7B-f16.gguf"))
    assert "no mmproj file of its own" in plan(model).vision
    assert tower_file(model, vision=other) == str(other)
    for name in ("mmproj-F16.gguf", "mmproj-smol-1.7b-f32.gguf"):
        shutil.copy(OWN, model.with_name(name))
        assert tower_file(model) == str(model.with_name(name))


def test_a_failed_download_of_an_mmproj_file_stops_only_images(hub, llama, caplog):
    hub.files = {"m-Q8_0.gguf": llama, "mmproj-f16.gguf": OWN.read_bytes()}
    # Its header comes, and then the Hub refuses it.
    hub.is_rate_limited = lambda *_: hub.refusals.update({"mmproj-f16.gguf": (403, None)} if hub.downloads else {})
    with LLM(f"{REPO}:Q8_0", **SMALL) as llm:
        assert llm.generate("Hi", PARAMS)[0].token_ids
        with pytest.raises(RequestError, match="could not be downloaded"):
            llm.chat(CHAT, PARAMS)
    assert "could not be downloaded" in caplog.text
    with pytest.raises(CheckpointError):
        answer(f"{REPO}:Q8_0", vision="on")
    hub.is_rate_limited, hub.refusals, hub.commit = lambda *_: False, {}, "1" * 40  # the repo has moved on since
    assert answer(f"{REPO}:Q8_0", vision="on") == answer(f"{REPO}:Q8_0")


@pytest.mark.parametrize("has_settings", [True, False])
def test_a_model_that_is_here_sees_with_no_request(hub, seeing, has_settings):
    hub.files = {file.name: file.read_bytes() for file in seeing("qwen35").iterdir()}
    for name in hub.files:  # as another program would, or an earlier version
        if has_settings or "processor" not in name:
            huggingface_hub.hf_hub_download(REPO, name)
    hub.requests.clear()
    assert plan(REPO).vision.processor.mean == ((0.4, 0.5, 0.6) if has_settings else (0.5, 0.5, 0.5))
    assert not hub.requests
    assert answer(REPO, vision="on") == answer(seeing("qwen35"))


def test_the_processors_settings_come_with_the_weights(hub, seeing):
    hub.files = {file.name: file.read_bytes() for file in seeing("qwen35").iterdir()}
    LLM(REPO, **SMALL, vision="off").close()
    assert answer(REPO) == answer(seeing("qwen35"))


def test_a_repos_mmproj_file_comes_with_its_model(hub, llama, model):
    hub.files = {"m-Q8_0.gguf": llama, "mmproj-f32.gguf": OWN.read_bytes(), "mmproj-f16.gguf": OWN.read_bytes()}
    assert tower_file(f"{REPO}:Q8_0").endswith("mmproj-f16.gguf")
    assert not hub.downloads
    assert answer(f"{REPO}:Q8_0") == answer(model, vision=OWN)
    assert hub.downloads == ["m-Q8_0.gguf", "mmproj-f16.gguf"]
    hub.requests.clear()
    assert answer(f"{REPO}:Q8_0")
    assert not hub.requests


def test_a_model_that_is_here_gets_its_mmproj_file_only_if_asked(hub, llama):
    hub.files = {"m-Q8_0.gguf": llama, "mmproj-f16.gguf": OWN.read_bytes()}
    LLM(f"{REPO}:Q8_0", **SMALL, vision="off").close()
    assert "turn vision on" in plan(f"{REPO}:Q8_0").vision
    assert hub.downloads == ["m-Q8_0.gguf"]
    assert answer(f"{REPO}:Q8_0", vision="on") == answer(f"{REPO}:Q8_0")


def test_ollamas_projector_layer(hub, llama, model, tmp_path):
    store = tmp_path / "home/.ollama/models"
    (store / "blobs").mkdir(parents=True)
    add_model(store, "registry.ollama.ai/library/smol/latest", model=llama, projector=OWN.read_bytes())
    assert answer("smol") == answer(model, vision=OWN)
