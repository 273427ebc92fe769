import re
import sys
from types import SimpleNamespace

import gguf
import psutil
import pytest

from benchmarks import ballast, full_size
from benchmarks.errors import BenchmarkError
from benchmarks.make_full_size import FIRST_WORD, TYPES, Recipe, random_blocks
from outrider import host
from tests.support.systems import needs_proc

MIB = 1 << 20


@pytest.mark.parametrize("kind", TYPES)
def test_random_blocks_have_the_values_that_were_asked_for(kind):
    values = gguf.dequantize(random_blocks(kind, 0.02)[-2000:], gguf.GGMLQuantizationType[kind])
    assert 0.013 < values.std() < 0.03  # some scales come only in powers of two
    assert abs(values.mean()) < 0.001


@needs_proc
def test_a_small_model_goes_through_the_row(tmp_path, monkeypatch, capsys):
    recipe = Recipe(("Q4_K", "Q4_0", "Q5_K"), "Q4_0", layers=4, experts=32, vocab_size=FIRST_WORD + 500)
    bench = full_size.Bench(tmp_path, recipe, threads=2, repeats=1, prompt_tokens=32, decode_steps=2)
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(bench.weight_cache))
    full_size.run(bench, None, ["full"], 0.6)
    assert 0 < bench.file.stat().st_size - recipe.size_bytes < MIB
    out = capsys.readouterr().out
    assert "| full size | Outrider |" in out
    prefill, decode = map(int, re.findall(r"(\d+)%", out))
    # A token takes 8 of the 32, and only a prompt's last token goes through the last of the 4 layers' experts.
    assert (3 * 95 + 25) / 4 < prefill <= (3 * 100 + 25) / 4
    assert 25 < decode <= 50


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark is for Linux")
def test_the_ballast_holds_all_but_what_is_to_be_left(monkeypatch):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 300 * MIB)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    others = set(psutil.Process().children())
    with ballast.leaving(100 * MIB):
        [process] = set(psutil.Process().children()) - others
        assert 200 * MIB < process.memory_info().rss < 300 * MIB
    assert not process.is_running()
    with pytest.raises(BenchmarkError, match="Less memory"), ballast.leaving(400 * MIB):
        pass
