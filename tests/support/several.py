"""Models of one size that give unlike answers, and the requests that tell them apart."""

import json
import shutil

import numpy as np

from tests.support import TINY


def write_variant(folder, seed, source=TINY):
    """A copy of a model, with the last bits of some of its weights redrawn."""
    shutil.copytree(source, folder)
    file = folder / "model.safetensors"
    data = np.fromfile(file, np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    data[start::4] ^= np.random.default_rng(seed).integers(0, 32, len(data[start::4]), np.uint8)
    data.tofile(file)
    return folder


def draw_request(rng, writers, embedder):
    """A route and a body."""
    text = " ".join(rng.choices(["def", "main", "Hello", "the", "return", "import", "sky"], k=rng.randint(1, 30)))
    sampled = {"model": rng.choice(writers), "max_tokens": rng.randint(2, 10), "temperature": 1.0}
    sampled |= {"seed": rng.randrange(1000), "stream": rng.random() < 0.4}
    messages = [{"role": "user", "content": text}]
    return rng.choice(
        [
            ("/v1/chat/completions", sampled | {"messages": messages, "logprobs": True}),
            ("/v1/completions", sampled | {"prompt": text, "logprobs": 0}),
            ("/v1/messages", sampled | {"messages": messages}),
            ("/v1/responses", sampled | {"input": text, "max_output_tokens": 16}),
            ("/tokenize", {"model": sampled["model"], "prompt": text}),
            ("/v1/embeddings", {"model": embedder, "input": [text[:100], "sky"]}),
        ]
    )


def gist(route, body, response):
    """All of an answer that must not depend on the server: its text, logprobs, tokens or vectors."""
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        parts = [response.json()]
    else:
        parts = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    texts, numbers = [], []

    def collect(key, value):
        if isinstance(value, dict):
            for item in value.items():
                collect(*item)
        elif isinstance(value, list):
            for item in value:
                collect(key, item)
        elif isinstance(value, str) and key in ("text", "content", "reasoning_content", "thinking", "delta"):
            texts.append(value)
        elif key in ("logprob", "token_logprobs", "embedding") or (key, route) == ("tokens", "/tokenize"):
            numbers.append(value)

    collect(None, parts)
    return "".join(texts), numbers
