"""`batch --output`: a run that was stopped ends as one that was not, and no file is mixed or lost."""

import errno
import json
import os
import re
import shutil

import pytest

from outrider import host
from outrider.cli.batch_file import open_results
from outrider.cli.batch_lines import parse_lines
from tests.server.running import user, wait_until
from tests.support import TINY
from tests.support.pictures import saved, shape

GGUF = TINY.parent / "images/ollama-qwen35.gguf"
FLAGS = "--threads", "1", "--max-tokens", "12", "--temperature", "1.5"
SHARED = "A long start, which the prefix cache keeps. " * 6
REQUESTS = [
    {"id": 1, "prompt": SHARED},
    {"custom_id": "b", "url": "/v1/chat/completions", "body": {"messages": user(SHARED), "n": 2, "logprobs": True}},
    {"id": "bad", "prompt": [10**6]},
    {"messages": user("Say Zürich."), "logprobs": 1},
    {"custom_id": "e", "url": "/v1/completions", "body": {"prompt": SHARED, "seed": -1}},
]
LINES = [json.dumps(request).encode() + b"\n" for request in REQUESTS * 6]


def untimed(data):
    return re.sub(rb'"(created|prefill_seconds|decode_seconds)": [^,}]+', rb'"\1": 0', data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run(cli, path):
    def run(lines, *flags, model=TINY):
        return cli("batch", model, "-", "--output", path, *FLAGS, *flags, stdin=b"".join(lines))

    return run


def test_a_batch_killed_three_times_ends_with_the_bytes_of_one_that_was_not(run, spawn, path):
    assert run(LINES).status == 1
    whole = path.read_bytes()
    path.write_bytes(b"")
    speeds = ["--max-seqs", "1"], ["--speculate", "off"], ["--draft-tokens", "3", "--max-seqs", "2"]
    for number, flags in enumerate(speeds, 1):
        child = spawn("batch", TINY, "-", "--output", path, *FLAGS, *flags)
        child.send(b"".join(LINES[: 8 * number + 4]))  # its input stays open, so it cannot end first
        wait_until(lambda least=8 * number - 3: path.read_bytes().count(b"\n") >= least)
        if number == 1:
            assert "Another batch is writing" in run(LINES).err
        child.process.kill()
        child.process.wait()
        path.write_bytes(path.read_bytes()[: -(number - 1) * 40 or None])  # as if it was killed in a write
    outcome = run(LINES)
    assert (outcome.status, outcome.out) == (1, "")
    assert re.search(r"30 requests \(2\d from before\), 6 failed", outcome.err)
    assert untimed(path.read_bytes()) == untimed(whole)
    repeats = [json.loads(line) for line in whole.splitlines()[:: len(REQUESTS)]]
    assert len({tuple(result["token_ids"]) for result in repeats}) > 1, "Equal lines must still be different samples."


def test_a_file_may_end_at_any_byte(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def finish():
        lines = parse_lines(enumerate(['{"a": 1}', "{", '{"b": 2}'], 1))
        with open_results(str(path), "0" * 12) as results:
            results.skip_done(lines)
            results.begin("1" * 12, 64)
            for line in lines:
                results.add(line, {"text": "北京\u2028\n", "stats": {"line": line.number}})
        return path.read_bytes()

    whole = finish()
    for size in range(len(whole) + 1):
        for zeros in (0, 9) if size else (0,):
            path.write_bytes(whole[:size] + bytes(zeros))
            assert finish() == whole


def test_a_full_disk_keeps_the_results_so_far(run, path, monkeypatch):
    write_at = host.write_at

    def write_little(descriptor, data, offset):
        write_at(descriptor, data[:99] if offset else data, offset)
        if offset:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(host, "write_at", write_little)
        outcome = run(LINES[:2])
    assert (outcome.status, json.loads(path.read_bytes())["id"]) == (2, 1)
    assert "No space left on device. Its results are kept" in outcome.err
    assert "2 requests (1 from before), 0 failed" in run(LINES[:2]).err


def test_nothing_that_would_mix_results_changes_the_file(run, path, tmp_path):
    other = shutil.copytree(TINY, tmp_path / "other")
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    lines = [LINES[0], LINES[3]]
    run(lines, "--max-context", "300")
    first, second = path.read_bytes().splitlines(keepends=True)
    data = bytearray((other / "model.safetensors").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    (other / "model.safetensors").write_bytes(data)
    torn = first + second + second[:30]
    for content, given, flags, cause in [
        (torn, [lines[0], LINES[0]], [], "Line 2 of the input is not what line 2"),
        (torn, lines[:1], [], "more results than the input has requests"),
        (torn, lines, ["--seed", "1"], "other sampling flags"),
        (torn, lines, ["--chat-template-kwargs", '{"a": 1}'], "other sampling flags"),
        (torn, lines, ["--max-context", "301"], "a context of 300 tokens"),
        (torn, lines, ["--kv-cache-dtype", "f32"], "another model"),
        (torn, lines, ["--chat-template", template], "another model"),
        (first + b"oops\n" + second, lines, [], "Line 2 of"),
        (first + second.replace(b"-300-", b"-301-"), lines, [], "from another batch"),
        (first.replace(b"v1-", b"v2-"), lines, [], "a newer Outrider"),
        *((notes, lines, [], "did not write it") for notes in (b"my notes", b'{"text": "a"}', b"\n", bytes(9), *lines)),
    ]:
        path.write_bytes(content)
        outcome = run(given, *flags)
        assert (outcome.status, path.read_bytes()) == (2, content)
        assert cause in outcome.err
    path.write_bytes(first)
    assert "another model" in run(lines, model=other).err
    # The context is taken from the file, and the model may have moved.
    assert run(lines, model=shutil.copytree(TINY, tmp_path / "moved")).status == 0
    assert untimed(path.read_bytes()) == untimed(first + second)


@pytest.mark.parametrize(("old", "new"), [(b"<turn>assistant:", b"<turn>Assistant:"), (b"<|image>", b"<|imago>")])
def test_a_gguf_file_with_another_template_or_tokenizer_is_another_model(run, tmp_path, old, new):
    data, model = GGUF.read_bytes(), tmp_path / "model.gguf"
    assert old in data
    model.write_bytes(data)
    assert run(LINES[3:4], model=model).status == 0
    model.unlink()
    model.write_bytes(data.replace(old, new))
    assert "another model" in run(LINES[3:4], model=model).err


def test_an_image_that_has_changed_is_another_input(run, path, tmp_path):
    image = tmp_path / "a.png"
    lines = [json.dumps({"messages": user([{"type": "image", "image": str(image)}])}).encode()]
    image.write_bytes(saved(shape("red", "circle")))
    run(lines)
    assert "1 request (1 from before)" in run(lines).err
    image.write_bytes(saved(shape("blue", "circle")))
    assert "Line 1 of the input, or an image that it names, is not" in run(lines).err


@pytest.mark.parametrize(("name", "cause"), [(".", "must be a plain file"), ("absent/out.jsonl", "No such file")])
def test_an_output_that_cannot_be_used_is_refused_before_loading(cli, weightless, tmp_path, name, cause):
    outcome = cli("batch", weightless, "-", "--output", tmp_path / name)
    assert outcome.status == 2
    assert cause in outcome.err
