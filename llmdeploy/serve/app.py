"""The server's routes, as an ASGI application."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from llmdeploy.errors import LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.serve.access_middleware import AccessMiddleware
from llmdeploy.serve.admission import AdmissionController
from llmdeploy.serve.body_reader import BodyReader
from llmdeploy.serve.endpoints import GenerateEndpoint, PoolingEndpoint, TokenizerEndpoint
from llmdeploy.serve.http_errors import HttpError, error_response
from llmdeploy.serve.metrics import Metrics
from llmdeploy.serve.protocols import anthropic, llama_server, pooling
from llmdeploy.serve.protocols.base_request import GenerateRequest
from llmdeploy.serve.protocols.openai_chat import ChatCompletionRequest
from llmdeploy.serve.protocols.openai_completions import CompletionRequest
from llmdeploy.serve.protocols.responses import ResponsesRequest
from llmdeploy.text.json_values import Json

# The paths that run the model, each with the class that parses its body and writes its response.
GENERATE_ROUTES: dict[str, type[GenerateRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": anthropic.MessagesRequest,
    "/chat/completions": ChatCompletionRequest,
    "/responses": ResponsesRequest,
    "/completion": llama_server.LlamaCompletionRequest,
    "/completions": llama_server.LlamaCompletionRequest,
}
POOLING_ROUTES: dict[str, type[pooling.PoolingBody]] = {
    "/v1/embeddings": pooling.EmbeddingBody,
    "/v1/rerank": pooling.RerankBody,
    "/embedding": pooling.LlamaEmbeddingBody,
    "/embeddings": pooling.LlamaEmbeddingBody,
    "/rerank": pooling.RerankBody,
    "/reranking": pooling.RerankBody,
    "/v1/reranking": pooling.RerankBody,
}
_TOKENIZER_ROUTES = {
    "/tokenize": llama_server.tokenize,
    "/detokenize": llama_server.detokenize,
    "/apply-template": llama_server.apply_template,
    "/v1/messages/count_tokens": anthropic.count_tokens,
}
_HEALTH_PATHS = ("/health", "/v1/health")

_PAGE_FOLDER = Path(__file__).with_name("page")
_PAGE_FILES = {f"/page/{file.name}": file for file in _PAGE_FOLDER.iterdir()}
_PAGE_FILES["/"] = _PAGE_FOLDER / "index.html"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def create_app(llm: LLM, api_keys: Sequence[str] | None) -> ASGIApp:
    metrics = Metrics(llm)
    body_reader = BodyReader()
    admission = AdmissionController(llm.plan)

    async def get_metrics(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = []
    for path, request_class in GENERATE_ROUTES.items():
        generate = GenerateEndpoint(
            llm, request_class, body_reader=body_reader, admission=admission, metrics=metrics
        )
        routes.append(Route(path, generate, methods=["POST"]))
    for path, body_class in POOLING_ROUTES.items():
        pool = PoolingEndpoint(
            llm, body_class, body_reader=body_reader, admission=admission, metrics=metrics
        )
        routes.append(Route(path, pool, methods=["POST"]))
    routes += _status_routes(llm)
    for path, handler in _TOKENIZER_ROUTES.items():
        endpoint = TokenizerEndpoint(llm, handler, body_reader=body_reader, admission=admission)
        routes.append(Route(path, endpoint, methods=["POST"]))
    routes += [Route(path, _get_page_file) for path in _PAGE_FILES]
    routes.append(Route("/metrics", get_metrics))

    expected_errors = (HTTPException, LlmdeployError, ValidationError, ClientDisconnect)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(expected_errors, _handle_error))
    return AccessMiddleware(
        app, llm.plan.serving, api_keys=api_keys or (), public_paths={*_HEALTH_PATHS, *_PAGE_FILES}
    )


def _status_routes(llm: LLM) -> list[Route]:
    """The GET routes that describe the server and its model."""
    plan = llm.plan
    model_card = {
        "id": plan.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llmdeploy",
        "meta": {"n_ctx": plan.capacity.context, "n_ctx_train": plan.model.trained_context_length},
    }
    plan_summary = plan.model_dump(mode="json", include={"name", "memory", "predicted", "capacity"})
    plan_summary |= {
        "backend": llm.backend,
        "notices": plan.notices,
        "images": bool(plan.projector),
    }

    def get_health(_: Request) -> Json:
        if llm.engine_loop.failure:
            raise HttpError(503, "the model has failed")
        return {"status": "ok"}

    def list_models(_: Request) -> Json:
        return {"object": "list", "data": [model_card]}

    def get_model(request: Request) -> Json:
        if request.path_params["name"] != plan.name:
            raise HttpError(404, f"this server runs only {plan.name}")
        return model_card

    return [
        *(_json_route(path, get_health) for path in _HEALTH_PATHS),
        _json_route("/v1/models", list_models),
        _json_route("/models", list_models),
        _json_route("/v1/models/{name:path}", get_model),
        _json_route("/props", lambda _: llama_server.properties(llm)),
        _json_route("/plan", lambda _: plan_summary),
    ]


def _json_route(path: str, get_body: Callable[[Request], Json]) -> Route:
    async def endpoint(request: Request) -> Response:
        return JSONResponse(get_body(request))

    return Route(path, endpoint)


async def _get_page_file(request: Request) -> Response:
    return FileResponse(_PAGE_FILES[request.scope["path"]], headers=_PAGE_HEADERS)


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(HttpError(error.status_code, error.detail))
    if isinstance(error, ClientDisconnect):
        return error_response(HttpError(400, "the client left"))
    return error_response(error)
