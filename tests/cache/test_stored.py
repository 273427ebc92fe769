"""What earlier releases stored must still be a hit, and still be exact.

`python -m tests.cache.test_stored` writes the current format's sample. Never rewrite a released one.
"""

import os
import shutil

import pytest

from outrider import LLM, SamplingParams
from tests.support import FIXTURES, TINY

STORED = FIXTURES / "cache-v1"
OPTIONS = {"weights": "f32", "kv_cache_dtype": "q8", "ssm_h_storage": "bf16", "threads": 1, "draft_tokens": 2}
PROMPT = list(range(300, 337))


@pytest.mark.parametrize("source", ["folder", "blob"])
def test_version_1(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OUTRIDER_ISA", "portable")
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    folder = shutil.copytree(STORED, tmp_path / "cache") if source == "folder" else None
    with LLM(TINY, **OPTIONS, cache_dir=folder) as llm, LLM(TINY, **OPTIONS, prefix_cache=False) as cold:
        if source == "blob":
            llm.import_prefix((STORED / "prefix.blob").read_bytes())
        [result], [expected] = llm.generate(PROMPT, params), cold.generate(PROMPT, params)
    assert (result.stats.cached_tokens, result.token_ids, caplog.records) == (36, expected.token_ids, [])
    assert result.logprobs == expected.logprobs


if __name__ == "__main__":
    os.environ["OUTRIDER_ISA"] = "portable"
    with LLM(TINY, **OPTIONS, cache_dir=STORED) as writer:
        blob = writer.export_prefix(PROMPT)
    (STORED / "prefix.blob").write_bytes(blob)
