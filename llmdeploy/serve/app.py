"""The server's routes."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llmdeploy.errors import LlmdeployError
from llmdeploy.llm.api import LLM
from llmdeploy.serve.admission import Admission, Ticket
from llmdeploy.serve.bodies import Refusal, parse_json
from llmdeploy.serve.generating import Endpoint, failure_response
from llmdeploy.serve.guard import Guard
from llmdeploy.serve.metrics import Metrics
from llmdeploy.serve.protocols import llama_server
from llmdeploy.serve.protocols.anthropic import Messages
from llmdeploy.serve.protocols.generation import Generation
from llmdeploy.serve.protocols.openai import ChatCompletion, Completion
from llmdeploy.serve.protocols.responses import Responses
from llmdeploy.serve.uploads import Uploads
from llmdeploy.serve.writing import Writer
from llmdeploy.text.dialects import Json

ENDPOINTS: dict[str, type[Generation]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/chat/completions": ChatCompletion,
    "/responses": Responses,
    "/completion": llama_server.NativeCompletion,
    "/completions": llama_server.NativeCompletion,
}
_PAGE = Path(__file__).with_name("page")
_PAGE_FILES = {"/": "index.html"} | {f"/page/{path.name}": path.name for path in _PAGE.iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_HEALTH = ("/health", "/v1/health")
_ANSWER_BYTES_FOR_EACH_BYTE = 4  # of a question, such as the ids of its text
Handler = Callable[[Request], Awaitable[Response]]


def create_app(llm: LLM, keys: Sequence[str] | None) -> ASGIApp:
    plan, metrics = llm.plan, Metrics(llm)
    uploads, admission = Uploads(), Admission(plan)
    card = {
        "id": plan.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llmdeploy",
    }
    card["meta"] = {
        "n_ctx": plan.capacity.context,
        "n_ctx_train": plan.model.trained_context_length,
    }

    def health(_: Request) -> Json:
        if llm.engine.failure:
            raise Refusal(503, "the model has failed")
        return {"status": "ok"}

    def model(request: Request) -> Json:
        if request.path_params["name"] != plan.name:
            raise Refusal(404, f"this server runs only {plan.name}")
        return card

    async def exposition(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(request: Request) -> Response:
        return FileResponse(_PAGE / _PAGE_FILES[request.scope["path"]], headers=_PAGE_HEADERS)

    overview = plan.model_dump(mode="json", include={"name", "memory", "predicted", "capacity"})
    facts: dict[str, Callable[[Request], Json]] = {
        **dict.fromkeys(_HEALTH, health),
        **dict.fromkeys(("/v1/models", "/models"), lambda _: {"object": "list", "data": [card]}),
        "/v1/models/{name:path}": model,
        "/props": lambda _: llama_server.properties(llm),
        "/plan": lambda _: (
            overview
            | {"backend": llm.backend, "notices": plan.notices, "images": bool(plan.projector)}
        ),
    }
    questions = {
        "/tokenize": llama_server.tokenize,
        "/detokenize": llama_server.detokenize,
        "/apply-template": llama_server.apply_template,
        "/v1/messages/count_tokens": _count_tokens,
    }
    routes = [
        *(
            Route(path, Endpoint(llm, kind, uploads, admission, metrics), methods=["POST"])
            for path, kind in ENDPOINTS.items()
        ),
        *(Route(path, partial(_tell, fact)) for path, fact in facts.items()),
        *(
            Route(path, _Question(partial(answer, llm), uploads, admission), methods=["POST"])
            for path, answer in questions.items()
        ),
        *(Route(path, page) for path in _PAGE_FILES),
        Route("/metrics", exposition),
    ]
    failures = dict.fromkeys(
        (HTTPException, LlmdeployError, ValidationError, ClientDisconnect), _refuse
    )
    return Guard(
        Starlette(routes=routes, exception_handlers=failures),
        plan.serving,
        keys or (),
        {*_HEALTH, *_PAGE_FILES},
    )


async def _tell(fact: Callable[[Request], Json], request: Request) -> Response:
    return JSONResponse(fact(request))


@dataclass(frozen=True)
class _Question:
    """An endpoint that needs no place in the queue."""

    answer: Callable[[Json], Json]
    uploads: Uploads
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Ticket(self.admission) as ticket:

            def work(data: bytearray) -> Json:
                ticket.hold_prompt(_ANSWER_BYTES_FOR_EACH_BYTE * len(data))
                return self.answer(parse_json(data))

            answer = await self.uploads.process(Request(scope, receive), work)
            await Writer(send).send_whole(answer)


def _count_tokens(llm: LLM, data: Json) -> Json:
    """Also of a prompt that is too long: clients ask in order to find out."""
    prompt = llm.prompter.of_chat(Messages.model_validate(data).chat(), limited=False)
    return {"input_tokens": len(prompt.ids)}


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail)
    return failure_response(
        Refusal(400, "the client left") if isinstance(error, ClientDisconnect) else error
    )
