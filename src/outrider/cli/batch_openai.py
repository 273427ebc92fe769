"""OpenAI's batch format. A line's body is read and answered by the server's own code, with no HTTP."""

import dataclasses
import json
from typing import TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from outrider.checks import shown
from outrider.cli.batch_lines import Answer, Job, Json, Line, Setting
from outrider.errors import OutriderError, RequestError
from outrider.server.defaults import Defaults
from outrider.server.failures import Failure
from outrider.server.pooler import run_pooling
from outrider.server.protocols.chat import ChatRequest
from outrider.server.protocols.chat_events import ChatEncoder
from outrider.server.protocols.choice_events import ChoicesEncoder
from outrider.server.protocols.completions import CompletionEncoder, CompletionRequest
from outrider.server.protocols.embeddings import EmbeddingRequest
from outrider.server.protocols.encoding import encode
from outrider.server.protocols.fields import Fields
from outrider.service import need_generation

Body = TypeVar("Body", bound=Fields)

_CHAT, _COMPLETIONS, _EMBEDDINGS = _URLS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


class _BadLine(RequestError):
    """A mistake outside a line's body. As it names no request, it gets an `error` and no `response`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class OpenAiFormat:
    """Lines of `custom_id`, `method`, `url` and `body`."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def start(self, line: Line, request: Json) -> Job:
        url, body = _read_envelope(request)
        if url == _EMBEDDINGS:
            answer = self._embed(line, _validated(EmbeddingRequest, body))
            return Job([], lambda: answer)
        kind: type[ChatRequest | CompletionRequest] = ChatRequest if url == _CHAT else CompletionRequest
        return self._generate(line, _validated(kind, body | {"stream": False}))

    def refuse(self, line: Line, error: Exception) -> Answer:
        if error is line.request or isinstance(error, _BadLine):
            code = error.code if isinstance(error, _BadLine) else "invalid_json_line"
            return Answer(_record(line, error={"code": code, "message": str(error), "line": line.number}))
        if isinstance(error, RequestValidationError):
            failure = Failure.of(error)
        elif isinstance(error, OutriderError):
            failure = dataclasses.replace(Failure.of(error), message=self._setting.describe(error))
        else:
            failure = Failure(500, self._setting.describe(error))
        return Answer(_response(line, failure.status, failure.for_openai()))

    def _embed(self, line: Line, body: EmbeddingRequest) -> Answer:
        service = self._setting.service
        pooled = run_pooling(service, body.translate(truncates=False))
        return Answer(_response(line, 200, json.loads(encode(body.answer(pooled, service.name)))))

    def _generate(self, line: Line, body: ChatRequest | CompletionRequest) -> Job:
        setting, service = self._setting, need_generation(self._setting.service)
        params, kwargs = setting.defaults(line), dict(setting.template_kwargs or {})
        if body.max_tokens is None:  # the flag is a default here, where the server's is also a cap
            body.max_tokens = params.max_tokens
        if setting.is_repeatable and body.seed is None:  # also where it was -1
            body.seed = params.seed
        encoder: ChoicesEncoder
        if isinstance(body, ChatRequest):
            request, encoder = body.translate(kwargs, service.prompts.sees_images), ChatEncoder(body, service.name)
        else:
            request, encoder = body.translate(), CompletionEncoder(body, service.name)
        request = Defaults(kwargs, dataclasses.replace(params, max_tokens=None)).apply(request, body.model_fields_set)
        generations = service.submit(request)

        def finish() -> Answer:
            try:
                encoder.open(sum(len(generation.prompt_ids) for generation in generations[:: request.n]))
                for generation in generations:
                    for delta in generation.deltas():
                        encoder.add(delta)
            finally:
                for generation in generations:
                    generation.cancel()
            answer = json.loads(encode(encoder.whole()))
            if setting.is_repeatable:
                answer["id"] = encoder.id_prefix + line.digest[4:].hex()
                del answer["usage"]["prompt_tokens_details"]
                for choice in answer["choices"]:
                    choice["stats"] = setting.stats(choice["stats"])
            return Answer(_response(line, 200, answer), answer["usage"]["completion_tokens"])

        return Job(generations, finish)


def _read_envelope(request: Json) -> tuple[str, Json]:
    custom_id, method, url, body = map(request.get, ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str):
        raise _BadLine("invalid_custom_id", f"custom_id must be a string, not {shown(custom_id)}.")
    if method not in (None, "POST"):
        raise _BadLine("invalid_method", f"method must be POST, not {shown(method)}.")
    if not isinstance(url, str) or (path := "/v1" + url.removeprefix("/v1")) not in _URLS:  # Azure's have no /v1
        raise _BadLine("invalid_url", f"url must be one of {', '.join(_URLS)}, not {shown(url)}.")
    if not isinstance(body, dict):
        raise _BadLine("invalid_body", f"body must be an object, not {shown(body)}.")
    return path, body


def _validated(kind: type[Body], body: Json) -> Body:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        errors = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(errors, body=body) from None


def _response(line: Line, status: int, body: Json) -> Json:
    return _record(line, response={"status_code": status, "request_id": f"req_{line.digest[4:].hex()}", "body": body})


def _record(line: Line, *, response: Json | None = None, error: Json | None = None) -> Json:
    custom_id = line.request.get("custom_id") if isinstance(line.request, dict) else None
    return {"id": f"batch_req_{line.digest[4:].hex()}", "custom_id": custom_id, "response": response, "error": error}
