"""The stamp on each line of an `--output` file, which says what the line was made from."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import xxhash

from outrider.checkpoints import Checkpoint
from outrider.errors import RequestError
from outrider.loading import ModelFiles
from outrider.options import EngineOptions
from outrider.runner.fingerprint import fingerprint
from outrider.sampling import SamplingParams
from outrider.service import PoolingService, Service, need_pooling
from outrider.text.template_file import read_template

VERSION = "v1"
_STAMP = re.compile(rf"{VERSION}-([0-9a-f]{{12}})-(\d{{1,10}})-([0-9a-f]{{12}})-([0-9a-f]{{12}})")
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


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
    texts = [checkpoint.read_text(name) for name in _TEXT_FILES]
    if isinstance(service, PoolingService):
        return _hash(texts, _probe_pooling(service))
    circuit, tower = service.plan.circuit, service.plan.vision
    return _hash(
        texts,
        _probe_pooling(service),
        [fingerprint(service.engine.runner, graph) for graph in (circuit.forward, circuit.logits)],
        sorted(checkpoint.generation_config.items()),
        None if options.chat_template is None else read_template(options.chat_template),
        None if isinstance(tower, str) else (tower.processor.max_tokens, str(options.vision or "on")),
    )


def _probe_pooling(service: Service | PoolingService) -> object:
    """Pooling has no fingerprint, but one vector's bits depend on all that one would cover."""
    try:
        model = need_pooling(service)
        return model.max_context, model.embed("A", truncate=True).values.tobytes()
    except RequestError:  # it gives no vectors
        return None


def _hash(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())[:12]
