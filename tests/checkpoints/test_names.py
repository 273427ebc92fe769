"""Tags, URLs and revisions name the file that llama.cpp's and Ollama's users expect."""

import re
import time
from collections import Counter
from contextlib import suppress

import huggingface_hub
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from outrider import LLM, load_circuit
from outrider.checkpoints.gguf.names import choose
from outrider.checkpoints.hub_name import HubName, parse_hub_name
from outrider.errors import CheckpointError
from outrider.models import open_checkpoint
from tests.checkpoints.fake_hub import COMMIT, REPO, SMALL, tensor_names

PAGE = f"https://huggingface.co/{REPO}"
FILES = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "dflash-m-Q4_K_M.gguf",
    "dspark-m-Q4_K_M.gguf",
    "eagle3-m-Q4_K_M.gguf",
    "m-F16.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-mtp-Q4_K_M.gguf",
    "m-mtp-Q6_K.gguf",
    "m-q4_k_m.gguf",
    "mmproj-Q5_0.gguf",
    "mtp-m-Q8_0.gguf",
    "x-Q8_0.gguf",
    "y-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", "m-q4_k_m.gguf"),
        (None, "m-q4_k_m.gguf"),
        ("latest", "m-q4_k_m.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q8_0", "x-Q8_0.gguf"),
        ("Q6_K", "m-mtp-Q6_K.gguf"),
        ("F16", "m-F16.gguf"),
        ("BF16", FILES[0]),
        ("BF16/", FILES[0]),
        (FILES[1], FILES[0]),
        ("mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf"),
        ("Q5_0", None),
        ("Q4_K", None),
        ("Q4.K.M", None),
    ],
)
def test_which_file_a_tag_means(tag, expected):
    assert choose(tag, FILES) == choose(tag, FILES[::-1]) == expected


@pytest.mark.parametrize(
    "names", [["z-UD-Q4_K_M.gguf", "a-Q8_0.gguf"], ["z-Q8_0.gguf", "a-Q2_K.gguf"], ["a.gguf", "b-Q2_K.gguf"]]
)
def test_the_default_is_q4_k_m_then_q8_0_then_the_first(names):
    assert choose(None, names) == names[0]


@pytest.mark.parametrize(
    ("text", "tag", "revision"),
    [
        (f"hf.co/{REPO}", None, None),
        (f"hf.co/{REPO}:Q4_K_M", "Q4_K_M", None),
        (f"huggingface.co/{REPO}:Q4/m.gguf", "Q4/m.gguf", None),
        (f"{PAGE}:latest", "latest", None),
        (f"{PAGE}/", None, None),
        (f"https://www.huggingface.co/{REPO}", None, None),
        (f"www.hf.co/{REPO}:Q8_0", "Q8_0", None),
        (f"{PAGE}?show_file_info=Q2%2Fm.gguf", "Q2/m.gguf", None),
        (f"{PAGE}/tree/v2/Q2?library=x&show_file_info=Q2%2Fm.gguf", "Q2/m.gguf", "v2"),
        (f"{PAGE}?show_file_info=model.safetensors", None, None),
        (f"{PAGE}/tree/main", None, None),
        (f"{PAGE}/tree/v2/Q4_K_M", "Q4_K_M/", "v2"),
        (f"{PAGE}/blob/main/config.json", None, None),
        (f"{PAGE}/blob/main/a%20b.gguf", "a b.gguf", None),
        (f"{PAGE}/resolve/{COMMIT}/Q4/m.gguf?download=true", "Q4/m.gguf", COMMIT),
        (f"{PAGE}/resolve/refs%2Fpr%2F3/m.gguf", "m.gguf", "refs/pr/3"),
        (f"hf://{REPO}@v2/m.gguf", "m.gguf", "v2"),
        (f"hf://{REPO}:Q8_0", "Q8_0", None),
    ],
)
def test_urls(text, tag, revision):
    assert parse_hub_name(text, None) == HubName(REPO, tag, revision)


@pytest.mark.parametrize(
    ("text", "revision", "fault"),
    [
        ("http://localhost/models/a/m.gguf", None, "not the URL of a model's repo.*give its path"),
        (f"https://huggingface.co/datasets/{REPO}", None, "not the URL"),
        (f"{PAGE}/discussions/1", None, "not the URL"),
        ("https://[", None, "not the URL"),
        (f"{PAGE}/tree/v2", "v3", "at the revision 'v2', but 'v3'"),
        (f"{PAGE}/tree/..%2F..%2Fx", None, "not the name of a branch"),
        *((REPO, revision, "not the name of a branch") for revision in ("", "../x", "/x", "a\nb", "a\\b", 3)),
        (".", "main", "only a Hugging Face repo has a revision"),
    ],
)
def test_bad_names_are_refused_with_no_request(hub, text, revision, fault):
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint(text, revision)
    assert hub.requests == []


@given(st.lists(st.sampled_from([*"/:@.%?[ \0é", "..", "a", "b.gguf", "tree", "resolve", "%2F", REPO])).map("".join))
def test_any_url_gives_a_name_or_a_clear_error(tail):
    for start in ("hf.co/", "hf://", "https://", f"{PAGE}/resolve/"):
        with suppress(CheckpointError):
            name = parse_hub_name(start + tail, None)
            assert re.fullmatch(r"[\w.-]+/[\w.-]+", name.repo_id)
            assert ".." not in (name.revision or "")


def mark_of(model, revision=None):
    """Downloads a model that `marked` made, and tells which it is."""
    checkpoint = open_checkpoint(model, revision)
    tensor_names(checkpoint)
    return checkpoint.generation_config["top_k"]


@pytest.mark.parametrize(
    "model", [REPO, f"hf.co/{REPO}", f"hf.co/{REPO}:Q4_K_M", f"{PAGE}/resolve/main/m-UD-Q4_K_M.gguf?download=true"]
)
def test_every_form_downloads_one_file_once_and_opens_offline(hub, marked, model, monkeypatch):
    hub.files = {"m-Q2_K.gguf": b"x", "m-UD-Q4_K_M.gguf": marked(1), "dflash-m-Q4_K_M.gguf": b"x"}
    assert mark_of(model) == 1
    hub.push({"m-UD-Q4_K_M.gguf": marked(2)})
    assert mark_of(model) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mark_of(model) == 1
    assert hub.downloads == ["m-UD-Q4_K_M.gguf"]


def test_a_url_of_the_chosen_endpoint(hub):
    assert tensor_names(open_checkpoint(f"{constants.ENDPOINT}/{REPO}/tree/main")) == ["a", "b"]


def test_a_downloaded_near_match_does_not_hide_the_exact_one(hub, marked):
    hub.files = {"m-UD-Q4_K_M.gguf": marked(1), "m-Q4_K_M.gguf": marked(2)}
    assert [mark_of(f"{REPO}:UD-Q4_K_M"), mark_of(f"{REPO}:Q4_K_M")] == [1, 2]


def test_a_repo_of_both_kinds_is_its_checkpoint_unless_there_is_a_tag(hub, marked):
    hub.files["m-Q8_0.gguf"] = marked(1)
    assert [mark_of(f"{REPO}:latest"), mark_of(REPO)] == [1, 5]


@pytest.mark.parametrize(("tag", "told"), [("", "a-Q8_0"), (":Q8_0", "a-Q8_0"), (":Q2_K", "m-UD-Q2_K"), (":F16", None)])
def test_a_choice_is_told(hub, marked, caplog, tag, told):
    hub.files = dict.fromkeys(["a-Q8_0.gguf", "b-Q8_0.gguf", "m-UD-Q2_K.gguf", "m-F16.gguf"], marked(1))
    open_checkpoint(REPO + tag)
    assert caplog.messages == ([f"For {REPO}{tag}, Outrider takes {told}.gguf."] if told else [])


@pytest.fixture(params=["safetensors", "gguf"])
def versions(request, hub, marked):
    """The name of a model whose mark is 1, and a function that gives the files of another version."""
    if request.param == "gguf":
        name, files = f"{REPO}:Q8_0", lambda mark: {"Q8_0/m-Q8_0.gguf": marked(mark)}
    else:
        name, files = REPO, lambda mark: {"generation_config.json": b'{"top_k": %d}' % mark}
    hub.files |= files(1)
    return name, files


def test_asking_for_main_refreshes_the_plain_name(hub, versions):
    name, files = versions
    assert mark_of(name) == 1
    hub.push(files(2))
    assert open_checkpoint(name, "main").generation_config["top_k"] == 2
    assert mark_of(name) == 1  # only a whole download replaces it
    assert mark_of(name, "main") == 2
    hub.requests.clear()
    assert [mark_of(name), mark_of(name, COMMIT), mark_of(name)] == [2, 1, 2]
    assert hub.requests == []
    hub.downloads.clear()
    assert (mark_of(name, "main"), hub.downloads) == (2, [])


@pytest.mark.parametrize("revision", [COMMIT, "v1", "refs/pr/1"])
@pytest.mark.parametrize("has_main", [False, True])
def test_another_revision_never_becomes_the_plain_name(hub, versions, revision, has_main, monkeypatch):
    name, files = versions
    hub.push(files(2))
    hub.branches = {"v1": COMMIT, "refs/pr/1": COMMIT}
    if has_main:  # as another program, or an earlier release, left it
        for filename in [*SMALL, "a.safetensors", "b.safetensors", *files(2)]:
            huggingface_hub.hf_hub_download(REPO, filename)
        hub.push(files(3))
    assert [mark_of(name, revision), mark_of(name)] == [1, 2]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [mark_of(name, revision), mark_of(name)] == [1, 2]
    [repo] = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert len(repo.revisions) == 2


def test_without_the_hub_a_branch_is_what_it_was_with_a_warning(hub, versions, caplog):
    name, _ = versions
    mark_of(name)
    hub.stop()
    assert mark_of(name, "main") == 1
    assert "as it was downloaded: the Hugging Face Hub did not say where 'main' is now" in caplog.messages[0]
    with pytest.raises(CheckpointError, match="cannot be reached"):
        open_checkpoint(name, "v1")


def test_an_unknown_revision(hub, versions):
    mark_of(versions[0])
    with pytest.raises(CheckpointError, match="owner/model has no branch, tag or commit 'v9'"):
        open_checkpoint(versions[0], "v9")


def test_the_revision_is_an_option(hub, marked):
    hub.files = {"m.gguf": marked(1)}
    hub.push({"m.gguf": b"damaged"})
    assert load_circuit(REPO, revision=COMMIT).family == "Qwen2"
    with LLM(REPO, revision=COMMIT, threads=1, max_context=64) as llm:
        assert llm.logits([1, 2]).shape == (2, 59)


def test_every_request_waits_out_a_rate_limit(hub, versions, monkeypatch, caplog):
    waits, counts = [], Counter()

    def is_rate_limited(*request):
        counts[request] += 1
        return counts[request] <= 2

    monkeypatch.setattr(time, "sleep", waits.append)
    hub.is_rate_limited = is_rate_limited
    assert mark_of(versions[0]) == 1
    assert set(waits) == {8}  # as long as the Hub asks, and a second more
    assert len(waits) == len(caplog.messages) >= len(counts)


def test_a_rate_limit_that_lasts_is_named(hub, versions, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.is_rate_limited = lambda method, path: True
    with pytest.raises(CheckpointError, match=r"HTTP 429.*HF_TOKEN"):
        open_checkpoint(versions[0])
    assert len(waits) == 5
