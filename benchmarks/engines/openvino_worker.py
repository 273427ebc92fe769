"""Loads a model in OpenVINO GenAI, and answers each JSON line on stdin with one on stdout.

It runs in OpenVINO's own environment, so it imports nothing of ours. Start it only through `openvino.py`, which keeps
it off the network. Its arguments are the model, its setup as JSON, and any requests to run before it reads.
"""

import itertools
import json
import os
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def load(model: str, setup: dict[str, Any]) -> openvino_genai.LLMPipeline:
    properties = setup["properties"]
    if properties.get("ATTENTION_BACKEND") != "SDPA":
        scheduler = properties["scheduler_config"] = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = setup["keeps_prompts"], setup["step_tokens"]
    return openvino_genai.LLMPipeline(model, "CPU", **properties)


def generate(pipeline: openvino_genai.LLMPipeline, prompts: list[list[int]], **options: Any) -> dict[str, Any]:
    """The prompts are of one length."""
    ids = np.array(prompts, np.int64)
    inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    began = time.perf_counter()
    results = pipeline.generate(inputs, do_sample=False, **options)
    seconds = time.perf_counter() - began
    times = results.perf_metrics.raw_metrics.m_new_token_times  # of each step, in milliseconds
    return {
        "seconds": seconds,
        "decode_seconds": (times[-1] - times[0]) / 1000,
        "lengths": [len(tokens) for tokens in results.tokens],
        "steps": len(times),
    }


def main(model: str, setup: str, *requests: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the library prints too
    pipeline = load(model, json.loads(setup))
    for line in itertools.chain(requests, sys.stdin):
        print(json.dumps(generate(pipeline, **json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
