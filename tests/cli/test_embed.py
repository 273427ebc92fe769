import json

import numpy as np
import pytest

from outrider import LLM
from outrider.cli import embed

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
