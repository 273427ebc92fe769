"""The routes of Ollama's API."""

import time

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.ollama import models
from outrider.server.protocols.ollama.answers import NDJSON, ChatLines, GenerateLines, LineEncoder
from outrider.server.protocols.ollama.chat import OllamaChatRequest
from outrider.server.protocols.ollama.embed import OlderEmbedRequest, OllamaEmbedRequest
from outrider.server.protocols.ollama.fields import GenerationFields, ModelFields
from outrider.server.protocols.ollama.generate import GenerateRequest
from outrider.server.served import ServedModel
from outrider.server.serving import Serving
from outrider.service import GenerationRequest
from outrider.text import Conversation

_STREAMED: dict[int | str, Json] = {200: {"content": {NDJSON: {}}}}
_MAKING = "Outrider makes no models. Give `outrider serve` a GGUF file or a folder, with --lora or --chat-template."
_REFUSALS = {
    "/api/pull": "No request makes this server download a model. On its machine, run `outrider pull MODEL`.",
    "/api/delete": "No request makes this server delete a model. On its machine, run `outrider rm MODEL`.",
    "/api/copy": "Outrider copies no models. To rename one, run `outrider serve MODEL --served-model-name NAME`.",
    "/api/push": "Outrider uploads no models. `outrider list` shows those on this machine.",
    "/api/create": _MAKING,
    "/api/blobs/{digest}": _MAKING,
}


def add_ollama(router: APIRouter, serving: Serving) -> None:
    _add_generation(router, serving)
    _add_embedding(router, serving)
    _add_lists(router, serving)
    for path, message in _REFUSALS.items():
        _add_refusal(router, path, message)


def _add_generation(router: APIRouter, serving: Serving) -> None:
    kwargs = serving.defaults.template_kwargs

    def respond(model: ServedModel, body: GenerationFields, request: GenerationRequest, lines: LineEncoder) -> Response:
        response = serving.generate(model, serving.defaults.apply(request, body.options.model_fields_set), lines)
        response.media_type = NDJSON
        return response

    @router.post("/api/chat", responses=_STREAMED)
    async def ollama_chat(body: OllamaChatRequest) -> Response:
        model = await serving.models.get(body.model, body.keep_alive)
        lines = ChatLines(body, model.model_info.name)
        if body.is_empty:
            return JSONResponse(lines.without_reply(await _load_or_unload(model, body)))
        return respond(model, body, body.translate(kwargs, model.model_info.sees_images), lines)

    @router.post("/api/generate", responses=_STREAMED)
    async def ollama_generate(body: GenerateRequest) -> Response:
        model = await serving.models.get(body.model, body.keep_alive)
        name = model.model_info.name
        if body.is_empty:
            return JSONResponse(GenerateLines(body, name).without_reply(await _load_or_unload(model, body)))
        card = model.card  # with no family, the files are on another machine
        request = body.translate(kwargs, has_template="tools" in card.capabilities or not card.family)
        turns = body.turns if isinstance(request.prompts[0], Conversation) else None
        return respond(model, body, request, GenerateLines(body, name, turns))


def _add_embedding(router: APIRouter, serving: Serving) -> None:
    @router.post("/api/embed")
    async def ollama_embed(body: OllamaEmbedRequest) -> Response:
        arrived_at, model = time.perf_counter(), await serving.models.get(body.model, body.keep_alive)
        name = body.model or model.model_info.name
        if not body.input:
            await _load_or_unload(model, body)
            return JSONResponse({"model": name, "embeddings": []})
        return serving.pool(
            model, body.translate(), lambda pooled: body.answer(pooled, name, arrived_at, model.load_seconds)
        )

    @router.post("/api/embeddings")
    async def ollama_embeddings(body: OlderEmbedRequest) -> Response:
        model = await serving.models.get(body.model, body.keep_alive)
        if not body.prompt:
            await _load_or_unload(model, body)
            return JSONResponse({"embedding": []})
        return serving.pool(model, body.translate(), body.answer)


def _add_lists(router: APIRouter, serving: Serving) -> None:
    @router.head("/api/tags", include_in_schema=False)
    @router.get("/api/tags")
    async def ollama_tags() -> Json:
        return {"models": [models.listed(each.model_info, each.card) for each in await serving.models.listed()]}

    @router.get("/api/ps")
    async def ollama_ps() -> Json:
        loaded = sorted(serving.models.loaded(), key=lambda each: -each.expires_at)
        return {"models": [models.running(model.model_info, model.card, until) for model, until in loaded]}

    @router.post("/api/show")
    async def ollama_show(body: models.ShowRequest) -> Json:
        model = await serving.models.get(body.model or body.name or None)
        return models.shown(model.model_info, model.card)

    @router.head("/api/version", include_in_schema=False)
    @router.get("/api/version")
    async def ollama_version() -> Json:
        return {"version": models.VERSION}


def _add_refusal(router: APIRouter, path: str, message: str) -> None:
    @router.api_route(path, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
    async def refuse() -> Response:
        raise RequestError(message)


async def _load_or_unload(model: ServedModel, body: ModelFields) -> str:
    """Does what a request with no input asks for, and gives Ollama's word for that."""
    if body.keep_alive == 0:
        await model.unload()
        return "unload"
    await model.load()
    return "load"
