"""pull, list and rm, on a Hub and a home of the tests' own."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer

from outrider import SamplingParams
from outrider.backends.native import weight_cache
from outrider.checkpoints.local import local_models
from outrider.checkpoints.local_names import find_name
from outrider.cli.serve_several import open_pool
from outrider.loading import ModelFiles, Progress, kept_cards, plan_memory
from outrider.loading.card import read_card
from outrider.models import open_checkpoint, open_local
from outrider.options import EngineOptions
from outrider.server.options import ServerOptions
from tests.checkpoints import gguf_cases
from tests.checkpoints.conftest import hub, marked, source  # noqa: F401
from tests.checkpoints.fake_hub import REPO
from tests.checkpoints.ollama_cases import STORE
from tests.support import TINY, drafter_cases
from tests.support.pooling_models import write_embedder
from tests.support.systems import CAN_LINK, IS_WINDOWS, needs_links

# ruff: noqa: F811 - the fixtures are another folder's


@pytest.fixture(autouse=True)
def packed(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "packed"))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    assert constants.HF_HUB_CACHE.startswith(str(tmp_path))
    return tmp_path / "packed"


@pytest.fixture
def pull(cli):
    def pull(*args):
        outcome = cli("pull", *args, "--threads=1")
        assert outcome.status == 0, outcome.err
        return outcome

    return pull


@pytest.fixture
def listed(cli, hub):
    def listed(*flags):
        before, outcome = len(hub.requests), cli("list", "--json", *flags)
        assert (outcome.status, outcome.err, len(hub.requests)) == (0, "", before)
        return {each["name"]: each for each in outcome.objects}

    return listed


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def size(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file() and not file.is_symlink())


def test_a_model_is_pulled_listed_run_offline_and_removed(cli, hub, pull, listed, packed, tmp_path):
    hub.files = contents(TINY)
    assert (cli("list").out, listed()) == ("", {})
    assert "packed" in pull(REPO).out
    [entry] = packed.glob("*.weights")
    model, repo = listed()[REPO], tmp_path / "cache/models--owner--model"
    assert (model["files_bytes"], model["packed_bytes"]) == (size(repo), entry.stat().st_size)
    assert (model["family"], model["quantisation"], model["source"]) == ("Qwen3.5", "BF16", "hub")
    header, row, total = (line.split() for line in cli("list").out.splitlines())
    assert (header[0], row[:3], total[0]) == ("model", [REPO, "3.9M", "BF16"], "total")
    requests = len(hub.requests)
    assert cli("run", REPO, "Hi", "--max-tokens=1", "--threads=1").status == 0
    assert (len(hub.requests), list(packed.glob("*.weights"))) == (requests, [entry])

    pull(TINY)
    pull(REPO, "--weights=q4")
    assert listed()[REPO]["packed_bytes"] > model["packed_bytes"]
    outcome = cli("rm", f"hf.co/{REPO}")
    assert (outcome.status, outcome.out.startswith(f"Deleted {REPO}: ")) == (0, True)
    assert (repo.exists(), len(list(packed.glob("*.weights"))), listed("--all")) == (False, 1, {})


def test_pull_refreshes_and_old_versions_count_and_go(cli, hub, pull, listed, packed, marked, tmp_path):
    hub.files = {"m-Q8_0.gguf": marked(1), "m-Q4_0.gguf": marked(2)}
    pull(f"{REPO}:Q8_0")
    pull(f"{REPO}:Q4_0")
    hub.push({"m-Q8_0.gguf": marked(3)})
    pull(f"{REPO}:Q8_0")
    pull(f"{REPO}:Q4_0")
    assert open_checkpoint(f"{REPO}:Q8_0").generation_config["top_k"] == 3
    sizes = {name: each["files_bytes"] // len(marked(1)) for name, each in listed().items()}
    assert sizes == {f"{REPO}:Q4_0": 1 if CAN_LINK else 2, f"{REPO}:Q8_0": 2}  # with no links, a copy a commit

    assert cli("rm", f"{REPO}:q8_0").status == 0
    [repo] = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert {file.file_name for revision in repo.revisions for file in revision.files} == {"m-Q4_0.gguf"}
    assert len(list((repo.repo_path / "blobs").iterdir())) == (1 if CAN_LINK else 0)
    assert [each["packed_bytes"] for each in listed().values()] == [size(packed, "*.weights")]
    assert cli("rm", f"{REPO}:Q4_0").status == 0
    assert (repo.repo_path.exists(), size(packed, "*.weights")) == (False, 0)


def test_rm_keeps_a_blob_that_another_file_shares_and_takes_no_near_match(cli, hub, pull, listed, marked):
    hub.files = {"m-BF16.gguf": marked(1), "m-Q8_0.gguf": marked(1), "a-Q4_0.gguf": marked(2), "b-Q4_0.gguf": marked(3)}
    for filename in hub.files:
        pull(f"{REPO}:{filename}")
    names = [f"{REPO}:{tag}" for tag in ("a-Q4_0.gguf", "b-Q4_0.gguf", "BF16", "Q8_0")]
    refusals = {
        f"{REPO}:F16": "Did you mean",
        f"{REPO}:Q4_0": "means 2 models",
        f"{REPO}:latest": "means 4 models",
        REPO: "means 4 models",
        "owner/other": "is not in",
        "": "is not",
    }
    refusals |= {"..": "is a path", f"{REPO}:../../x.gguf": "is not in", f"https://hf.co/{REPO}/tree/v1": "one version"}
    for name, words in refusals.items():
        outcome = cli("rm", f"{REPO}:Q8_0", name)
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert list(listed()) == names
    assert cli("rm", names[3], names[0]).status == 0
    assert list(listed()) == [f"{REPO}:BF16", f"{REPO}:Q4_0"]
    assert cli("rm", *listed()).status == 0
    assert listed("--all") == {}


def test_rm_takes_one_model_of_a_repo_and_no_other_weights(cli, hub, pull, listed, marked):
    hub.files = contents(TINY) | {"m-Q8_0.gguf": marked(1), "m.onnx": b"onnx"}
    pull(REPO)
    pull(f"{REPO}:Q8_0")
    onnx = Path(huggingface_hub.hf_hub_download(REPO, "m.onnx"))
    assert cli("rm", REPO, f"hf.co/{REPO}").status == 0
    assert (list(listed("--all")), size(onnx.parents[2]) < 1e6 + len(marked(1))) == ([f"{REPO}:Q8_0"], True)
    assert (cli("rm", REPO).status, listed(), onnx.read_bytes()) == (0, {}, b"onnx")
    assert (cli("rm", REPO).status, listed("--all")) == (0, {})


@needs_links
def test_rm_leaves_a_download_in_progress_and_a_linked_folder(cli, hub, pull, listed, marked, tmp_path):
    hub.files = {"m-Q8_0.gguf": marked(1)}
    pull(f"{REPO}:Q8_0")
    repo = tmp_path / "cache/models--owner--model"
    (repo / "blobs/abc.incomplete").write_bytes(b"half")
    assert (cli("rm", f"{REPO}:Q8_0").status, (repo / "blobs/abc.incomplete").exists()) == (0, True)
    (own := tmp_path / "own").mkdir()
    for tag in ("Q4_0", "Q5_0"):
        (own / f"m-{tag}.gguf").write_bytes(marked(2))
    (repo / "snapshots" / ("b" * 40)).symlink_to(own)
    assert ("is a link to" in cli("rm", f"{REPO}:Q4_0").err, len(contents(own))) == (True, 2)


def test_what_else_lies_in_the_cache_is_no_model(cli, hub, pull, listed, marked, tmp_path):
    hub.files = {"m-Q8_0.gguf": marked(1)}
    pull(f"{REPO}:Q8_0")
    for name in ("models--owner--model copy", "models--a--b--c", "models--"):
        shutil.copytree(tmp_path / "cache/models--owner--model", tmp_path / "cache" / name, symlinks=True)
    (tmp_path / "cache/models--owner--model.tar").write_bytes(b"archive")
    assert (list(listed("--all")), cli("rm", f"{REPO}.tar").status) == ([f"{REPO}:Q8_0"], 2)


def test_ollamas_name_for_a_repos_model_is_not_the_hubs_copy(cli, hub, pull, listed, marked, tmp_path):
    hub.files = {"m-Q8_0.gguf": marked(1)}
    pull(f"{REPO}:Q8_0")
    manifests = shutil.copytree(STORE, tmp_path / "home/.ollama/models") / "manifests"
    (manifests / "hf.co" / REPO).mkdir(parents=True, exist_ok=True)
    shutil.copy(manifests / "registry.ollama.ai/library/llama/0.24.0", manifests / "hf.co" / REPO / "Q8_0")
    before = listed()
    assert {f"hf.co/{REPO}:Q8_0", f"{REPO}:Q8_0"} <= before.keys()
    assert ("`ollama rm`" in cli("rm", f"hf.co/{REPO}:Q8_0").err, listed()) == (True, before)


def test_packed_copies_of_no_listed_model_are_told_of(cli, pull, packed):
    pull(TINY)
    assert f"{packed} also has " in cli("list").err
    assert ("--packed" in cli("rm", TINY).err, cli("rm", "--packed", TINY, "typo").status) == (True, 2)
    assert "Deleted the packed copies" in cli("rm", "--packed", TINY).out
    assert (size(packed, "*.weights"), "also has" in cli("list").err) == (0, False)


def test_rm_leaves_a_fork_and_takes_a_damaged_repo(cli, hub, pull, listed, tmp_path):
    hub.files = contents(write_embedder(tmp_path / "embedder"))
    pull(REPO)
    repo = tmp_path / "cache/models--owner--model"
    shutil.copytree(repo, tmp_path / "cache/models--owner--fork", symlinks=True)
    max(filter(Path.is_file, repo.rglob("*")), key=os.path.getsize).resolve().unlink()
    assert {name: each["capabilities"] for name, each in listed().items()} == {"owner/fork": ["embedding"]}
    assert f"`outrider pull {REPO}`" in listed("--all")[REPO]["error"]
    assert "1 other" in cli("list").err
    assert cli("rm", REPO).status == 0
    assert list(listed("--all")) == ["owner/fork"]


def test_other_programs_models_are_listed_and_never_deleted(cli, hub, pull, listed, packed, marked, tmp_path):
    home, studio = tmp_path / "home", tmp_path / "home/.lmstudio/models/owner/studio"
    shutil.copytree(STORE, home / ".ollama/models")
    studio.mkdir(parents=True)
    (studio / "m-Q8_0.gguf").write_bytes(marked(1))
    (studio / "cut-Q4_0.gguf").write_bytes(marked(1)[:-99])
    (studio / ("\x9b2J.gguf" if IS_WINDOWS else "\x1b[2J.gguf")).write_bytes(b"")
    before, models = contents(home), listed()
    assert [models[name]["source"] for name in ("llama:0.24.0", "owner/studio:Q8_0")] == ["ollama", "lm-studio"]
    for name, model in models.items():
        assert str(open_checkpoint(name).weight_files[0]) == model["path"]
    assert "truncated" in listed("--all")["owner/studio:Q4_0"]["error"]
    pull("llama:0.24.0")
    assert listed()["llama:0.24.0"]["packed_bytes"] == size(packed, "*.weights") > 0
    for name, words in {"llama:0.24.0": "`ollama rm`", "owner/studio:Q8_0": "LM Studio's", studio: "a path"}.items():
        outcome = cli("rm", name)
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert size(packed, "*.weights")  # a command that fails has deleted nothing
    assert cli("rm", "--packed", "llama:0.24.0", "owner/studio:Q8_0").status == 0
    assert (contents(home), size(packed, "*.weights"), hub.requests) == (before, 0, [])


@needs_links
def test_rm_deletes_a_link_out_of_the_cache_but_not_its_file(cli, hub, pull, marked, tmp_path):
    hub.files = {"m-Q8_0.gguf": marked(1)}
    pull(f"{REPO}:Q8_0")
    (own := tmp_path / "own.gguf").write_bytes(marked(2))
    folder = open_checkpoint(f"{REPO}:Q8_0").folder
    for link, name in (("m-Q4_0.gguf", f"{REPO}:Q4_0"), ("mmproj.gguf", REPO)):
        (folder / link).symlink_to(own)
        assert cli("rm", name).status == 0
    assert (own.read_bytes(), folder.exists()) == (marked(2), False)


def test_a_model_that_cannot_run_costs_no_weights_and_one_that_does_not_fit_is_still_pulled(cli, hub, pull, listed):
    hub.files = contents(TINY) | {"config.json": json.dumps({"model_type": "t5"}).encode()}
    assert (cli("pull", REPO).status, "model.safetensors" in hub.downloads) == (2, False)
    hub.push(contents(TINY))
    assert "not packed" in pull(REPO, "--memory=1M").err
    assert listed()[REPO]["packed_bytes"] == 0


def test_a_second_list_opens_only_the_models_that_have_changed(listed, packed, marked, tmp_path, monkeypatch):
    (studio := tmp_path / "home/.lmstudio/models/owner/studio").mkdir(parents=True)
    for tag in ("Q8_0", "Q4_0"):
        (studio / f"m-{tag}.gguf").write_bytes(marked(1))
    first, opened, open_local = listed(), [], kept_cards.open_local
    monkeypatch.setattr(kept_cards, "open_local", lambda model: opened.append(model.name) or open_local(model))
    assert (listed(), len(first), opened) == (first, 2, [])
    (studio / "m-Q4_0.gguf").write_bytes(b"GGUF")
    assert (list(listed()), opened) == (["owner/studio:Q8_0"], ["owner/studio:Q4_0"])
    (packed / "cards-v1.json").write_text('{"cut')
    assert list(listed().values()) == [first["owner/studio:Q8_0"]]


def test_infill_is_told_from_the_tokenizers_file_alone(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "coder")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for tokens in (["<fim_prefix>"], ["<fim_suffix>", "<fim_middle>"]):
        assert "insert" not in read_card(open_checkpoint(folder)).capabilities
        tokenizer.add_special_tokens(tokens)
        tokenizer.save(str(folder / "tokenizer.json"))
    assert "insert" in read_card(open_checkpoint(folder)).capabilities


def test_a_version_that_the_name_does_not_mean_is_listed_with_its_commit(hub, pull, listed):
    hub.files = contents(TINY)
    pull(REPO, "--revision", hub.commit)
    assert listed()[REPO]["revision"] == hub.commit


@pytest.mark.parametrize("command", ["rm", "serve", "launch"])
def test_usage_marks_a_repeated_argument_once(cli, command):
    [usage] = [line for line in cli(command, "--help").out.splitlines() if "Usage:" in line]
    assert (usage.count("..."), "[[" in usage) == (1, False)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Qwen3", "qwen3:latest"),
        ("qwen3:8B", "qwen3:8b"),
        ("llama", None),
        ("o/m:latest", "o/m"),
        ("hf.co/o/one:q8_0", "o/one:Q8_0"),
        ("o/one", "o/one:Q8_0"),
        ("o/two", None),
        ("o", None),
        ("", None),
    ],
)
def test_the_ways_to_write_a_name(text, meant):
    names = ["qwen3:latest", "qwen3:8b", "llama:1b", "o/m", "o/m:Q8_0", "o/one:Q8_0", "o/two:Q4_0", "o/two:Q8_0"]
    assert find_name(text, names) == meant


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((TINY, STORE, "--draft-model", TINY), "--draft-model is for one model"),
        (("--served-model-name=x",), "--served-model-name is for one model"),
        ((TINY, "--idle-minutes=1", "--replicas=2"), "Replicas serve one MODEL"),
        ((TINY, "--idle-minutes=-1"), "--idle-minutes must be"),
        ((TINY, "owner/typo"), "owner/typo is neither"),
        ((STORE, STORE / "blobs"), "no config.json"),
    ],
)
def test_mistakes_in_serving_several(cli, args, words):
    outcome = cli("serve", "--port=0", *args)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_a_drafter_comes_and_goes_with_its_model(cli, hub, pull, listed, tmp_path):
    folder = gguf_cases.write_checkpoint(tmp_path / "m", gguf_cases.CONFIGS["qwen35"])
    model = gguf_cases.write_gguf(tmp_path / "m.gguf", *gguf_cases.convert(folder))
    hub.files = {"m-F32.gguf": model.read_bytes(), "dflash-m.gguf": (drafter_cases.ORACLE / "dflash.gguf").read_bytes()}
    with open_pool([f"{REPO}:F32", str(TINY)], EngineOptions(threads=1), ServerOptions(), SamplingParams()) as pool:
        before = len(hub.requests)
        pool._catalog.entries[f"{REPO}:F32"].load(Progress(False)).close()  # as a request does
        assert (len(hub.requests), hub.downloads) == (before, ["m-F32.gguf"])
    pull(f"{REPO}:F32")
    assert hub.downloads == list(hub.files)
    sizes = {name: each["files_bytes"] for name, each in listed("--all").items()}
    assert sizes == {f"{REPO}:F32": sum(map(len, hub.files.values()))}
    hub.push({"m-F32.gguf": model.read_bytes() + bytes(32)})
    pull(f"{REPO}:F32")  # the drafter is now in an older snapshot
    assert plan_memory(ModelFiles(open_local(*local_models())), EngineOptions()).circuit.draft_block
    assert cli("rm", f"{REPO}:F32").status == 0
    assert listed("--all") == {}


@pytest.mark.parametrize("kind", ["dflash", "dspark", "assistant"])
def test_a_drafter_is_no_model(cli, hub, listed, tmp_path, kind):
    hub.files = contents(drafter_cases.write_case(tmp_path, kind)[1])
    outcome = cli("pull", REPO)
    assert (outcome.status, "is a drafter" in outcome.err, hub.downloads) == (2, True, ["config.json"]), outcome.err
    for filename in hub.files:
        huggingface_hub.hf_hub_download(REPO, filename)
    assert listed() == {}
