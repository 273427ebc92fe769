"""An embedding model on two replicas."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from outrider import LLM
from tests.server.running import command, user
from tests.support.pooling_models import TEXTS, write_embedder

pytestmark = pytest.mark.skipif(not find_spec("ray") and not os.environ.get("CI"), reason="needs the cluster extra")


def test_replicas_give_the_library_s_bits_and_its_refusals(tmp_path):
    model, texts = write_embedder(tmp_path), TEXTS * 120  # Ray sends an answer of over 100 KB by another way
    with LLM(model, threads=1) as llm:
        expected = llm.embed(texts)
    with command("--replicas=2", "--threads=2", "--memory=2G", model=model) as (process, cluster):
        assert cluster.start_log.count("embeds in 48 dimensions") == 2
        with ThreadPoolExecutor(4) as pool:
            for answer in pool.map(lambda _: cluster.http.post("/v1/embeddings", json={"input": texts}), range(4)):
                found = [item["embedding"] for item in answer.raise_for_status().json()["data"]]
                np.testing.assert_array_equal(np.array(found, np.float32), expected)
        for route, body, cause in (
            ("/v1/embeddings", {"input": "a" * 200}, "set truncate"),
            ("/v1/chat/completions", {"messages": user("Hi")}, "cannot write text"),
        ):
            answer = cluster.http.post(route, json=body)
            assert (answer.status_code, cause in answer.text) == (400, True)
        process.terminate()
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0
