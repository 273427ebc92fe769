import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrider import LLM
from outrider.cli import embed
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service import open_service
from tests.server.running import serving, user
from tests.support import GREETING, TINY
from tests.support.pooling_models import write_embedder, write_modules

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LINES = ["A cat sits.", "", "Zürich, 你好", "Last"]
LONG = "word " * 300


def test_each_line_has_the_library_s_vector(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "_LINES_AT_ONCE", 2)
    with LLM(MODEL, threads=1) as llm:
        whole, cut = llm.embed(LINES), llm.embed([*LINES, LONG], truncate=True, dimensions=8)
    (path := tmp_path / "texts.txt").write_bytes("\r\n".join([*LINES, "", ""]).encode("utf-16"))
    assert np.array_equal(np.array(cli("embed", MODEL, path, "--threads=1").objects, np.float32), whole)
    piped = cli("embed", MODEL, "--truncate", "--dimensions=8", stdin="\n".join([*LINES, LONG]).encode())
    assert np.array_equal(np.array(piped.objects, np.float32), cut)
    assert "Line 5 was cut to 256 tokens." in piped.err


@pytest.mark.parametrize(
    ("bad", "cause"), [(LONG.encode(), "add --truncate"), (b"caf\xe9", "not valid UTF-8")], ids=["long", "latin"]
)
def test_it_stops_at_a_bad_line(cli, bad, cause):
    outcome = cli("embed", MODEL, "--threads=1", stdin=b"\n".join([b"a", b"b", b"c", bad, b"e"]))
    assert (outcome.status, len(outcome.objects)) == (2, 3)
    assert "Error: Line 4: It " in outcome.err
    assert cause in outcome.err


def test_a_pipe_gets_each_vector_before_its_next_line(spawn):
    child = spawn("embed", MODEL, "--threads=1", "--dimensions=4")
    child.send(b"Hello\n")
    assert len(json.loads(child.read_until(b"]\n") + b"]")) == 4


def test_an_encoders_plan_needs_no_weights_and_is_what_it_loads(cli, tmp_path):
    model = write_embedder(tmp_path)
    with open_service(model, EngineOptions(threads=1), Progress(False)) as service:
        loaded = service.plan.total_bytes
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    [plan] = cli("plan", model, "--threads=1", "--json").objects
    assert (plan["total_bytes"], plan["capacity"]["max_context"]) == (loaded, 150)
    assert plan["parameters"] == sum(values.size for values in tensors.values())
    assert "tokens in a text, of the model's 160" in cli("plan", model).out
    assert "the memory budget is" in cli("plan", model, "--memory=100KiB").err


def test_a_decoder_that_embeds_still_runs_plans_and_serves(cli, tmp_path):
    model = write_modules(shutil.copytree(TINY, tmp_path / "model"), pooling={"pooling_mode": "lasttoken"})
    small = "--threads=1", "--memory=1G"
    assert GREETING in cli("run", model, "Hello", "--temperature=0", *small).out
    plain, pooled = (cli("plan", each, "--json", *small).objects[0]["items"] for each in (TINY, model))
    assert pooled == plain
    vectors = cli("embed", model, *small, stdin=b"Hello").objects
    with (
        open_service(model, EngineOptions(threads=1, memory="1G"), Progress(False)) as service,
        serving(service) as server,
    ):
        reply = server.openai.chat.completions.create(model="any", messages=user("Hello"), temperature=0)
        assert reply.choices[0].message.content == GREETING
        assert [server.http.post("/v1/embeddings", json={"input": "Hello"}).json()["data"][0]["embedding"]] == vectors
