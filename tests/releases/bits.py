"""The cases whose bits are recorded for each kernel set, and how each is observed."""

import hashlib
import json
import re
import struct
from functools import partial
from importlib.util import find_spec

from outrider import LLM, SamplingParams
from tests.releases.models import token_ids, write_model

# By the promise none of these changes a bit. They keep the cases small, and independent of the machine.
SIZES = {"threads": 1, "memory": "1GiB", "max_context": 512, "cache_memory": "16MiB", "progress": False}

_PROMPT = token_ids(270)  # attention has a second span from 256
_SAMPLING = {
    "greedy": {"temperature": 0},
    "default": {},
    "temperature": {"temperature": 1.5},
    "top_k": {"temperature": 1.5, "top_k": 5},
    "top_p": {"temperature": 1.5, "top_p": 0.8},
    "min_p": {"temperature": 1.5, "min_p": 0.1},
    "filters": {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    "bias": {"temperature": 1, "logit_bias": {5: 6.5, 17: 4, 30: -100}},
}
_FORECAST = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get the forecast.", "parameters": _FORECAST},
    }
]
_ASK = {"role": "user", "content": "Weather in Zürich for 3 days?"}
_CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Zürich", "days": 3}'},
}
_CALLED = [
    _ASK,
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "rainy"},
]
_HELLO, _COUNT = [{"role": "user", "content": "Hello"}], [{"role": "user", "content": "Count to 7."}]
_DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "dry": {"type": "boolean"}},
    "required": ["city", "dry"],
    "additionalProperties": False,
}
_CHATS = {  # messages, sampling options, and arguments of `chat`
    "reasoning": (_HELLO, {"temperature": 0}, {}),
    "no reasoning": ([{"role": "system", "content": "Be brief."}, *_COUNT], {}, _DIRECT),
    "short reasoning": (_COUNT, {"max_reasoning_tokens": 2}, {}),
    "stop": (_COUNT, {"temperature": 0, "stop": ["4,"]}, _DIRECT),
    "hot": (_HELLO, {"temperature": 2.5, "top_k": 20}, {}),
    "tool call": ([_ASK], {"temperature": 0}, {"tools": _TOOLS}),
    "tool result": (_CALLED, {}, {"tools": _TOOLS}),
    "required tool": (_HELLO, {}, {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
    "json_schema": ([_ASK], {"json_schema": _SCHEMA}, _DIRECT),
    "regex": (_COUNT, {"temperature": 1, "regex": r"[a-z]{3,8}: \d(, \d){3}"}, _DIRECT),
}


def digest(data):
    """Of bytes, or of plain values. JSON writes a float in full."""
    return hashlib.sha256(data if isinstance(data, bytes) else json.dumps(data).encode()).hexdigest()[:16]


def _fingerprints(blob):
    """The first section of each PART frame, as docs/cache.md lays them out."""
    headers = re.finditer(rb"OUTR....PART(....)", blob, re.DOTALL)
    starts = [header.end() + 8 * struct.unpack("<I", header[1])[0] for header in headers]
    return [blob[start : start + 16].hex() for start in starts]


def _sample(llm, prompt, max_tokens):
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3}
    params = [SamplingParams(seed=seed, **common, **own) for seed, own in enumerate(_SAMPLING.values())]
    return llm.generate([prompt] * len(params), params)


def _logprobs(results):
    return digest([(result.logprobs, result.top_logprobs) for result in results])


def _model(name, root, draft_model=None, **options):
    if draft_model:
        options["draft_model"] = write_model(root, draft_model)
    with LLM(write_model(root, name), **SIZES, draft_tokens=2, **options) as llm:
        blob = llm.export_prefix(_PROMPT)
        results = _sample(llm, _PROMPT, 6)
        return {
            "logits": digest(llm.logits(_PROMPT).tobytes()),
            "tokens": digest([result.token_ids for result in results]),
            "logprobs": _logprobs(results),
            "fingerprints": _fingerprints(blob),
            "prefix": digest(blob),
        }


def _samples(root):
    with LLM(write_model(root, "tiny"), **SIZES) as llm:
        results = _sample(llm, "def read(path):\n", 16)
    return {
        name: {"text": result.text, "tokens": digest(result.token_ids), "logprobs": _logprobs([result])}
        for name, result in zip(_SAMPLING, results, strict=True)
    }


def _chats(root):
    observed = {}
    with LLM(write_model(root, "tiny"), **SIZES) as llm:
        for name, (messages, sampling, arguments) in _CHATS.items():
            result = llm.chat(messages, SamplingParams(seed=7, max_tokens=60, logprobs=0, **sampling), **arguments)
            observed[name] = {
                "prompt_tokens": result.stats.prompt_tokens,
                "reasoning": result.reasoning,
                "text": result.text,
                "tool_calls": [[call["name"], call["arguments"]] for call in result.tool_calls],
                "finish_reason": result.finish_reason,
                "tokens": digest(result.token_ids),
                "logprobs": _logprobs([result]),
            }
    return observed


def _cases():
    """Each takes a folder to write models in, and gives plain values."""
    yield "samples", _samples
    yield "chats", _chats
    yield "llama,draft_model", partial(_model, "llama", draft_model="qwen35")

    # Between them these use every kernel: plain, hybrid with experts and an MTP head, and MLA with KDA.
    for name in ("llama", "qwen35-moe", "kimi-k3"):
        for formats in ("f32,f32,f32", "bf16,f16,bf16", "q8,q8,bf16", "q4,q8,f32"):
            options = dict(zip(("weights", "kv_cache_dtype", "ssm_h_storage"), formats.split(","), strict=True))
            yield f"{name},{formats}", partial(_model, name, **options)

    # Each family, and each type of GGUF, in the default formats.
    names = ["tiny", "llama-llama3", "qwen2", "qwen3", "qwen3-yarn", "qwen35", "qwen3-next", "kimi-linear"]
    names += [f"gguf-{name}:Q8_0" for name in ("llama", "qwen2", "qwen3-yarn", "qwen35", "qwen3-next", "kimi-linear")]
    names += ["gguf-llama-llama3:F16", "gguf-qwen35-moe:F16+Q8_0+BF16+F32", "gguf-kimi-k3:Q4_0+Q8_0+Q5_0"]
    names += [f"gguf-wide:{types}" for types in ("Q8_0", "Q5_0", "Q4_0", "Q6_K", "Q5_K", "Q4_K")]
    for name in names:
        yield name, partial(_model, name)
    # The first release, which has no `loading`, widened these by default.
    widened = {"weights": "widened"} if find_spec("outrider.loading") else {}
    yield "gguf-wide:Q4_1+Q3_K+Q4_K", partial(_model, "gguf-wide:Q4_1+Q3_K+Q4_K", **widened)
    yield "gguf-qwen35:Q8_0,q4", partial(_model, "gguf-qwen35:Q8_0", weights="q4")


CASES = dict(_cases())
