"""Runs one OpenAI request, and writes its answer whole or as chunks."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from pydantic import ValidationError

from llmdeploy.errors import InputError
from llmdeploy.llm import LLM, PromptTooLong
from llmdeploy.serve.requests import ChatCompletion, Generation
from llmdeploy.text.reply import Piece

MAX_BODY_BYTES = 16 << 20
Json = dict[str, Any]


class Answer:
    """Once started, it must be cancelled when nobody is listening any more."""

    def __init__(self, llm: LLM, body: Generation, ids: list[int]) -> None:
        self._body, self._prompt_tokens = body, len(ids)
        self._chat = isinstance(body, ChatCompletion)
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": llm.plan.name,
        }
        self._events: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._request = llm.start(
            ids,
            body.options(),
            lambda event: loop.call_soon_threadsafe(self._events.put_nowait, event),
        )

    @classmethod
    async def start(cls, llm: LLM, body: Generation) -> Answer:
        return cls(llm, body, await asyncio.to_thread(body.prompt_ids, llm))

    def cancel(self) -> None:
        self._request.ended = True
        self._events.put_nowait(ConnectionAbortedError("the client has gone"))

    async def whole(self) -> Json:
        pieces = [piece async for piece in self._pieces()]
        text, last = "".join(piece.text for piece in pieces), pieces[-1]
        content = (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        return self._wrap("chat.completion", content, last.finish) | self._usage(last)

    async def chunks(self) -> AsyncIterator[Json]:
        kind, role = "chat.completion.chunk", {"role": "assistant"}
        async for piece in self._pieces():
            if piece.text or piece.finish or role:
                content = (
                    {"delta": role | {"content": piece.text}}
                    if self._chat
                    else {"text": piece.text}
                )
                yield self._wrap(kind, content, piece.finish)
                role = {}
        if self._body.stream_options.include_usage:
            yield self._wrap(kind, {}, None) | {"choices": []} | self._usage(piece)

    async def _pieces(self) -> AsyncIterator[Piece]:
        while not isinstance(event := await self._events.get(), Exception):
            yield event
            if event.finish:
                return
        raise event

    def _wrap(self, chat_kind: str, content: Json, finish: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {
            **self._head,
            "object": chat_kind if self._chat else "text_completion",
            "choices": [choice],
        }

    def _usage(self, last: Piece) -> Json:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": last.tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def explain(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body for a failure."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where, what = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        return 400, error_body(400, f"{where}: {what}" if where else what)
    status = 400 if isinstance(error, InputError) else 500
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return status, error_body(status, str(error), code)
