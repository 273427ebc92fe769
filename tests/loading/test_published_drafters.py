"""How a published drafter is named and found, what it may cost, and what is refused."""

import json
import mmap
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from outrider import LLM, OutriderError, SamplingParams
from outrider.loading import ModelFiles, memory_warnings, plan_memory
from outrider.options import EngineOptions
from tests.checkpoints import gguf_cases
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.checkpoints.fake_hub import REPO
from tests.support import drafter_cases as cases
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs

DFLASH, DSPARK, MTP = (cases.ORACLE / f"{name}.gguf" for name in ("dflash", "dspark", "mtp-qwen35"))
JOB = Job(cases.TOKENS[:70], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2))
SMALL = {"max_context": 128, "max_seqs": 1}


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    work = tmp_path_factory.mktemp("headless")
    folder = gguf_cases.write_checkpoint(work / "m", gguf_cases.CONFIGS["qwen35"] | {"mtp_num_hidden_layers": 0})
    return gguf_cases.write_gguf(work / "m-F32.gguf", *gguf_cases.convert(folder))


@pytest.fixture
def model(headless, tmp_path):
    return shutil.copy(headless, tmp_path / headless.name)


def plan(model, **options):
    return plan_memory(ModelFiles(model), EngineOptions(**{"memory": "1GiB"} | options))


def run(model, **options):
    """Its drafter, and a result."""
    with open_service(model, **SMALL | options, draft_tokens=2) as service:
        poison(service)
        return service.plan.target.circuit.draft_source, run_jobs(service, [JOB])[0]


def test_the_likeliest_drafter_beside_the_model_is_a_line_of_the_plan(model):
    for source, name in [(MTP, "mtp-m-F32"), (DFLASH, "dflash-m-Q8_0"), (DSPARK, "dspark-other-Q8_0")]:
        shutil.copy(source, model.with_name(f"{name}.gguf"))
    found, plain = plan(model, **SMALL), plan(model, **SMALL, speculate="ngram")
    items = {item.name: item for item in found.items}
    assert items["drafter"].detail == f"DFlash, from {model.with_name('dflash-m-Q8_0.gguf')}"
    assert items["weights"] == plain.items[0]
    assert "draft_kv" in items
    assert not plain.circuit.draft
    assert not list(memory_warnings(found))
    assert plan(model, draft_head=MTP).circuit.draft_source == f"an MTP head, from {MTP}"
    assert not plan(model, draft_model=model).circuit.draft


def test_a_folder_is_found_by_its_publishers_name(tmp_path):
    target, drafter = cases.write_case(tmp_path, "assistant")
    drafter = drafter.rename(tmp_path / "gemma4-assistant")
    assert run(target)[0] == f"Gemma 4's assistant, from {drafter}"


def test_a_head_that_only_the_config_promises_gives_way_to_its_file(tmp_path):
    file = cases.write_target(tmp_path, "qwen35") / "model.safetensors"
    shutil.copy(MTP, tmp_path / "mtp-m.gguf")
    assert run(tmp_path)[0] == ""  # its own
    save_file({name: tensor for name, tensor in load_file(file).items() if not name.startswith("mtp.")}, file)
    assert run(tmp_path)[0].startswith("an MTP head")


@pytest.mark.parametrize("name", ["dflash2", "dspark-rnn", "assistant"])
def test_the_bytes_reserved_equal_the_plans(name, tmp_path, monkeypatch):
    target, drafter = cases.write_case(tmp_path, name)
    reserved, options = [], SMALL | {"draft_head": drafter, "draft_vocab": 9, "threads": 1, "speculate": "mtp"}

    class Watched(mmap.mmap):
        def __init__(self, descriptor, size_bytes, **options):
            reserved.append(size_bytes)

    monkeypatch.setattr(mmap, "mmap", Watched)
    with LLM(target, **options, memory="1GiB") as llm:
        llm.generate([JOB.prompt], JOB.params)
    assert sum(reserved) == plan(target, **options).total_bytes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "truncated"),
        (lambda: DFLASH.read_bytes()[:300], "truncated|damaged"),
        (lambda: DFLASH.read_bytes()[:-99], "truncated"),
        (lambda: DFLASH.read_bytes().replace(b"enc.output_norm", b"enc.output_nore"), "is missing"),
        (lambda: DFLASH.read_bytes().replace(b"dflash.block_size", b"dflash.block_sise"), "does not implement"),
        (lambda: (cases.ORACLE / "assistant.gguf").read_bytes(), "for another model"),
    ],
)
def test_a_bad_file_is_refused_if_named_and_costs_a_warning_if_found(model, content, message, caplog):
    _, expected = run(model)
    file = model.with_name("dflash-m.gguf")
    file.write_bytes(content())
    with pytest.raises(OutriderError, match=message):
        run(model, draft_head=file)
    caplog.clear()
    source, result = run(model)
    assert (source, output_of(result)) == ("", output_of(expected))
    [warning] = caplog.messages
    assert f"{file} lies beside the model, but is not used" in warning
    with pytest.raises(OutriderError, match=r"has no MTP head.* is not used"):
        run(model, speculate="mtp")


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def edit_tensors(change):
    return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (edit_config(aux_hidden_state_layer_ids=[1, 4]), "reads layer 4, and this one has 3"),
        (edit_config(aux_hidden_state_layer_ids=[]), "aux_hidden_state_layer_ids is"),
        (edit_config(aux_hidden_state_layer_ids=[0, 1, 2]), "fc.weight"),
        (edit_config(mask_token_id=59), "mask_token_id is 59"),
        (edit_config(block_size=10**6), "block_size is"),
        (edit_config(markov_head_type="other"), "markov_head_type is"),
        (edit_config(speculators_model_type="eagle3", architectures=[]), "none of DFlash"),
        (edit_tensors(lambda all: all | {"layers.0.self_attn.sinks": np.zeros(2, "f4")}), "sinks"),
        (edit_tensors(lambda all: all | {"d2t": all["d2t"] + 9}), "d2t does not list"),
        (edit_tensors(lambda all: all | {"d2t": all["d2t"][1:]}), "lack 'mtp.d2t'"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
    ],
)
def test_a_bad_folder_gives_way_to_the_next_drafter(harm, message, tmp_path, caplog):
    target, drafter = cases.write_case(tmp_path, "dspark")
    drafter = drafter.rename(tmp_path / "qwen35-DSpark")
    shutil.copy(DFLASH, target / "dflash-qwen35.gguf")
    harm(drafter)
    with pytest.raises(OutriderError, match=message):
        run(target, draft_head=drafter)
    assert run(target)[0].startswith("DFlash,")
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("name", ["dflash2", "assistant"])
def test_weights_that_are_not_finite_change_no_token(name, tmp_path):
    target, drafter = cases.write_case(tmp_path, name)
    edit_tensors(lambda all: {name: values * np.float16("nan") for name, values in all.items()})(drafter)
    _, result = run(target, draft_head=drafter, speculate="mtp", draft_vocab=9)
    assert output_of(result) == output_of(run(target, speculate="off")[1])


def test_a_found_drafter_takes_only_spare_memory(model):
    budgets = [int(plan(model, max_seqs=1, prefix_cache=False).total_bytes * share) for share in (0.2, 0.5, 1, 2, 40)]
    before = [plan(model, memory=budget) for budget in budgets]
    shutil.copy(DFLASH, model.with_name("dflash-m.gguf"))
    after = [plan(model, memory=budget) for budget in budgets]
    for plain, found in zip(before, after, strict=True):
        assert found.fits
        assert found.options == plain.options
        assert (found.capacity.max_context, found.mapped_bytes) == (plain.capacity.max_context, plain.mapped_bytes)
        assert found.circuit.draft or (found.items == plain.items and "no room" in found.passed_over[0])
    assert {bool(found.circuit.draft) for found in after} == {False, True}


@pytest.mark.parametrize("drafter", [DFLASH, MTP], ids=["dflash", "mtp"])
def test_a_cache_folder_still_hits_once_a_drafter_is_found(model, drafter, tmp_path, caplog):
    run(model, cache_dir=tmp_path / "cache")
    _, expected = run(model, cache_dir=tmp_path / "cache")
    shutil.copy(drafter, model.with_name(f"{drafter.stem}-m.gguf"))
    _, result = run(model, cache_dir=tmp_path / "cache", speculate="mtp")
    assert result.stats.cached_tokens == expected.stats.cached_tokens > 60
    assert result.stats.drafted_tokens
    assert output_of(result) == output_of(expected)
    assert not caplog.messages


def test_a_gpu_takes_a_drafter_that_was_found(model):
    shutil.copy(DFLASH, model.with_name("dflash-m.gguf"))
    found = plan(model, backend="cuda", gpu_memory="1GiB")
    assert found.target.circuit.draft_source.startswith("DFlash")
    assert not found.cpu_work


def test_another_models_drafter_in_the_same_folder_is_no_fault(model, caplog):
    shutil.copy(cases.ORACLE / "assistant.gguf", model.with_name("mtp-gemma-Q8_0.gguf"))
    assert run(model)[0] == ""
    assert not caplog.messages


@pytest.mark.parametrize("name", ["dflash", "dspark"])
@pytest.mark.parametrize("ids", [7, "abc", [[1], None], [10**9, -1]], ids=str)
def test_a_config_cannot_rank_a_drafters_tokens(name, ids, tmp_path):
    target, drafter = cases.write_case(tmp_path, name)
    edit_config(draft_token_ids=ids)(drafter)
    options = {"draft_vocab": 9} if name == "dflash" else {}
    with open_service(target, **SMALL, **options, draft_head=drafter) as service:
        assert list(service.engine.runner.plan.circuit.draft_vocabulary) == cases.OWN_TOKENS * (name == "dspark")


def test_a_drafter_in_the_models_repo_comes_with_it(hub, headless, monkeypatch):  # noqa: F811
    drafters = {
        "dflash-m-BF16.gguf": b"x",
        "dflash-m-Q8_0.gguf": DFLASH.read_bytes(),
        "mtp-m-F32.gguf": MTP.read_bytes(),
    }
    hub.files = {"m-F32.gguf": headless.read_bytes()} | drafters
    assert plan(f"{REPO}:F32").circuit.draft_block
    assert not hub.downloads
    assert run(f"{REPO}:F32")[0].startswith("DFlash")
    assert run(headless, draft_head=f"{REPO}:F32")[0].startswith("an MTP head")
    assert hub.downloads == ["m-F32.gguf", "dflash-m-Q8_0.gguf", "mtp-m-F32.gguf"]
    with pytest.raises(OutriderError, match=r"no drafter .*:Q2_K.* dflash-m-Q8_0"):
        plan(headless, draft_head=f"{REPO}:Q2_K")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run(f"{REPO}:F32")[0].startswith("DFlash")
    assert run(headless, draft_head=REPO)[0].startswith("DFlash")


def test_a_repo_of_safetensors_is_named(hub, tmp_path, monkeypatch):  # noqa: F811
    target, drafter = cases.write_case(tmp_path, "dspark")
    hub.files = {file.name: file.read_bytes() for file in drafter.iterdir()}
    assert run(target, draft_head=REPO)[0] == f"DSpark, from {REPO}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run(target, draft_head=REPO, speculate="mtp")[1].stats.drafted_tokens
