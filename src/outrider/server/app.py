"""The routes."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException as RoutingError
from starlette.middleware.cors import CORSMiddleware

from outrider.checks import shown
from outrider.server.bodies import JsonRoute
from outrider.server.client import Json, UnavailableError
from outrider.server.defaults import Defaults
from outrider.server.failures import Failure, is_anthropic
from outrider.server.guard import AccessMiddleware
from outrider.server.ollama_routes import add_ollama
from outrider.server.options import ServerOptions
from outrider.server.page_routes import add_page
from outrider.server.protocols import chat, completions, embeddings, messages, models, rerank, responses, tokens
from outrider.server.protocols.chat_events import ChatEncoder
from outrider.server.protocols.llama_cpp import ContentEncoder, InfillRequest, RawRequest
from outrider.server.protocols.message_events import MessageEncoder
from outrider.server.protocols.response_events import ResponseEncoder
from outrider.server.refusals import RefusalMiddleware
from outrider.server.served import ServedModels
from outrider.server.serving import Serving

_REFUSED: dict[int | str, Json] = {"4XX": {"description": "The request is refused."}}
_STREAMED: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}


def create_app(served: ServedModels, options: ServerOptions, defaults: Defaults, *, on_loopback: bool) -> FastAPI:
    """The HTTP application over a server's models."""
    app = FastAPI(title="Outrider", docs_url=None, redoc_url=None)  # those pages load scripts from elsewhere
    app.state.max_body_bytes, app.state.stall_seconds = options.max_body, options.stall_seconds
    app.state.max_image_bytes = options.max_image_body if served.may_see_images else 0
    router, serving = APIRouter(route_class=JsonRoute, responses=_REFUSED), Serving(served, options, defaults)
    _add_generation(router, serving)
    _add_pooling(router, serving)
    _add_inspection(router, serving)
    add_ollama(router, serving)
    add_page(router)
    app.include_router(router)
    app.add_exception_handler(RoutingError, _no_route)
    app.add_middleware(AccessMiddleware, options=options, on_loopback=on_loopback)
    paths = {route.path for route in router.routes if isinstance(route, JsonRoute)}
    app.add_middleware(RefusalMiddleware, metrics=serving.metrics, paths=paths)
    if options.allow_origin:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allow_origin, expose_headers=["Retry-After"], **allowed
        )
    return app


def _add_generation(router: APIRouter, serving: Serving) -> None:
    defaults, kwargs = serving.defaults, serving.defaults.template_kwargs

    @router.post("/v1/chat/completions", responses=_STREAMED)
    async def create_chat_completion(body: chat.ChatRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(kwargs, model.model_info.sees_images), body.model_fields_set)
        return serving.generate(model, request, ChatEncoder(body, model.model_info.name))

    @router.post("/v1/completions", responses=_STREAMED)
    async def create_completion(body: completions.CompletionRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(), body.model_fields_set)
        return serving.generate(model, request, completions.CompletionEncoder(body, model.model_info.name))

    @router.post("/infill", responses=_STREAMED)
    async def fill_in_code(body: InfillRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(), body.model_fields_set)
        return serving.generate(model, request, ContentEncoder(body, model.model_info.name))

    @router.post("/completion", responses=_STREAMED)
    async def complete_code(body: RawRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(), body.model_fields_set)
        return serving.generate(model, request, ContentEncoder(body, model.model_info.name))

    @router.post("/v1/responses", responses=_STREAMED)
    async def create_response(body: responses.ResponseRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(kwargs, model.model_info.sees_images), body.model_fields_set)
        return serving.generate(model, request, ResponseEncoder(body, model.model_info.name))

    @router.post("/v1/messages", responses=_STREAMED)
    async def create_message(body: messages.MessageRequest) -> Response:
        model = await serving.models.get(body.model)
        request = defaults.apply(body.translate(kwargs, model.model_info.sees_images), body.model_fields_set)
        body.max_tokens = request.params.max_tokens or body.max_tokens  # which tells a limit from a full context
        return serving.generate(model, request, MessageEncoder(body, model.model_info.name))


def _add_pooling(router: APIRouter, serving: Serving) -> None:
    async def respond(body: embeddings.EmbeddingRequest | rerank.RankingRequest) -> Response:
        model = await serving.models.get(body.model)
        request = body.translate(truncates=serving.options.truncate)
        return serving.pool(model, request, partial(body.answer, model=model.model_info.name))

    @router.post("/v1/embeddings")
    async def create_embeddings(body: embeddings.EmbeddingRequest) -> Response:
        return await respond(body)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank", include_in_schema=False)  # where Cohere's newer client posts
    async def rerank_documents(body: rerank.RankingRequest) -> Response:
        return await respond(body)


def _add_inspection(router: APIRouter, serving: Serving) -> None:
    served, kwargs, started_at = serving.models, serving.defaults.template_kwargs, int(time.time())

    @router.get("/v1/models")
    async def list_models(request: Request) -> Json:
        infos = [model.model_info for model in await served.listed()]
        return models.listing(infos, started_at, for_anthropic=is_anthropic(request.scope))

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, request: Request) -> Json:
        model = await served.get(name)
        return models.entry(model.model_info, started_at, for_anthropic=is_anthropic(request.scope))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: messages.CountRequest) -> Json:
        model = await served.get(body.model)
        return {"input_tokens": len(await model.tokenize(body.conversation(kwargs, model.model_info.sees_images)))}

    @router.post("/tokenize")
    async def tokenize(body: tokens.TokenizeRequest) -> Json:
        model = await served.get(body.model)
        subject = body.subject(kwargs, model.model_info.sees_images)
        token_ids = await model.tokenize(subject, body.add_special_tokens is not False)
        return {"count": len(token_ids), "max_model_len": model.model_info.max_context, "tokens": token_ids}

    @router.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeRequest) -> Json:
        model = await served.get(body.model)
        return {"prompt": await model.detokenize(body.tokens)}

    @router.head("/health")
    @router.get("/health")
    async def health() -> Json:
        if not served.is_ready:
            raise UnavailableError("No engine is ready.")
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def read_metrics() -> Response:
        text = serving.metrics.render(await served.loads(), [each.model.model_info for each in served.loaded()])
        return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, RoutingError)
    path = request.scope["path"]
    message = f"There is no route {request.method} {shown(path)}."
    if path.startswith("/v1/v1/"):
        message += " The base URL of an Anthropic client has no /v1."
    elif path.startswith(("/v1/api/", "/api/api/")):
        message += " The base URL of an Ollama client has no path."
    elif error.status_code == 404 and not path.startswith(("/v1/", "/api/")):
        message += " The base URL of an OpenAI client ends in /v1."
    return Failure(error.status_code, message, headers=error.headers or {}).response(request.scope)
