"""The stamp on each line of an `--output` file, which says what the line was made from."""

import dataclasses
import os
import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple, Self

import xxhash

from outrider.checkpoints import Checkpoint
from outrider.cli.batch_lines import Line
from outrider.errors import RequestError
from outrider.loading import ModelFiles
from outrider.media import read_image
from outrider.options import EngineOptions
from outrider.runner.fingerprint import fingerprint
from outrider.sampling import SamplingParams
from outrider.service import PoolingService, Service, need_pooling
from outrider.text.messages import check_messages

VERSION = "v1"
_STAMP = re.compile(rf"{VERSION}-([0-9a-f]{{12}})-(\d{{1,10}})-([0-9a-f]{{12}})-([0-9a-f]{{12}})")


class Stamp(NamedTuple):
    """Hashes of all that decides a result. What changes only the speed is in none of them."""

    model: str
    context: int  # in the clear, as a default one depends on the memory that was free
    flags: str
    line: str

    def __str__(self) -> str:
        return "-".join(map(str, [VERSION, *self]))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _STAMP.fullmatch(text)
        return cls(match[1], int(match[2]), match[3], match[4]) if match else None


def hash_flags(params: SamplingParams, template_kwargs: Mapping[str, Any] | None) -> str:
    """Options at their defaults are left out, so that a release which adds one still resumes."""
    values = {field.name: (getattr(params, field.name), field.default) for field in dataclasses.fields(params)}
    given = {name: value for name, (value, default) in values.items() if value != default and name != "cache_salt"}
    return _hash(sorted(given.items()), sorted((template_kwargs or {}).items()))


def hash_model(service: Service | PoolingService, files: ModelFiles | Checkpoint, options: EngineOptions) -> str:
    checkpoint = files.checkpoint if isinstance(files, ModelFiles) else files
    facts = [_describe_tokenizer(checkpoint), _probe_pooling(service)]
    if isinstance(service, PoolingService):
        return _hash(*facts)
    circuit, tower, template = service.plan.circuit, service.plan.vision, service.prompts.template
    return _hash(
        *facts,
        [fingerprint(service.engine.runner, graph) for graph in (circuit.forward, circuit.logits)],
        sorted(checkpoint.generation_config.items()),
        sorted(service.prompts.end_tokens),
        template and sorted(template.sources.items()),
        None if isinstance(tower, str) else (tower.processor.max_tokens, str(options.vision or "on")),
    )


def with_images(line: Line) -> Line:
    """The line, with the digests of its image files as they are now."""
    messages = line.request.get("messages") if isinstance(line.request, dict) else None
    try:
        contents = [message.get("content") for message in check_messages(messages)]
    except RequestError:
        return line
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return line._replace(images=tuple(_digest(part["image"]) for part in parts if part["type"] == "image"))


def hash_line(line: Line) -> str:
    return _hash(line.digest, line.images)


def _digest(source: str) -> bytes:
    """Empty for what is no image, or no plain file: a pipe can be read only once, and a data URL is in the line."""
    try:
        return read_image("", source).digest if os.path.isfile(os.path.expanduser(source)) else b""  # noqa: PTH111, PTH113
    except (RequestError, ValueError):
        return b""


def _describe_tokenizer(checkpoint: Checkpoint) -> object:
    """A GGUF file has its tokenizer and settings within it."""
    vocabulary = checkpoint.read_vocabulary()
    rules = (
        [sorted(rule) if isinstance(rule, Set) else rule for rule in vars(vocabulary).values()] if vocabulary else []
    )
    return rules, checkpoint.read_text("tokenizer.json"), checkpoint.read_json("tokenizer_config.json")


def _probe_pooling(service: Service | PoolingService) -> object:
    """Pooling has no fingerprint, but one vector's bits depend on all that one would cover."""
    try:
        model = need_pooling(service)
        return model.max_context, model.embed("A", truncate=True).values.tobytes()
    except RequestError:  # it gives no vectors
        return None


def _hash(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())[:12]
