"""Batch mode: OpenAI's batch JSON Lines from standard input, results in the same order out."""

from __future__ import annotations

import asyncio
import json
import sys
from collections import deque
from collections.abc import Iterable
from typing import TextIO

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.llm import LLM
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log
from llmdeploy.serve.answers import MAX_BODY_BYTES, Answer, Json, explain
from llmdeploy.serve.requests import ENDPOINTS
from llmdeploy.serve.standard_input import text_input

_QUEUED_FOR_EACH_SLOT = 8  # so that one long answer at the head leaves no slot idle


def run_batch(plan: Plan) -> None:
    if sys.stdin.isatty():
        raise InputError(
            "batch mode reads JSON Lines: llmdeploy apply RECIPE < in.jsonl > out.jsonl"
        )
    with LLM(plan) as llm:
        log.info("Running a batch with %s on %s", plan.name, llm.backend)
        done, failed = asyncio.run(answer_lines(llm, text_input(), sys.stdout))
    log.info("Answered %d of %d requests", done - failed, done)
    if failed:
        raise LlmdeployError(f"{failed} of {done} requests failed; their lines hold an `error`")


async def answer_lines(llm: LLM, lines: Iterable[str], out: TextIO) -> tuple[int, int]:
    """Returns how many results were written, and how many of them are errors."""
    pending: deque[asyncio.Task[Json]] = deque()
    outcomes: list[bool] = []

    async def write_until(left: int) -> None:
        while len(pending) > left:
            result = await pending.popleft()
            print(json.dumps(result), file=out, flush=True)
            outcomes.append(result["error"] is not None)

    for number, line in enumerate(lines, 1):
        if line.strip():
            pending.append(asyncio.create_task(_answer_line(llm, number, line)))
            await write_until(_QUEUED_FOR_EACH_SLOT * llm.plan.capacity.parallel)
    await write_until(0)
    return len(outcomes), sum(outcomes)


async def _answer_line(llm: LLM, number: int, line: str) -> Json:
    result: Json = {"id": f"batch_req_{number}", "custom_id": None, "response": None, "error": None}
    try:
        entry = _parse(line)
        result["custom_id"] = entry.get("custom_id")
        body = entry.get("body", entry)  # a bare request body will do
        default = (
            "/v1/completions"
            if isinstance(body, dict) and "prompt" in body
            else "/v1/chat/completions"
        )
        if (url := str(entry.get("url", default))) not in ENDPOINTS:
            raise InputError(f"url must be one of {', '.join(ENDPOINTS)}")
        answer = await (await Answer.start(llm, ENDPOINTS[url].model_validate(body))).whole()
        return result | {
            "response": {"status_code": 200, "request_id": answer["id"], "body": answer}
        }
    except (LlmdeployError, ValueError) as error:
        problem = explain(error)[1]["error"]
        code, message = problem["code"] or problem["type"], f"line {number}: {problem['message']}"
        return result | {"error": {"code": code, "message": message}}


def _parse(line: str) -> Json:
    if len(line) > MAX_BODY_BYTES:
        raise InputError(f"the line is longer than {MAX_BODY_BYTES >> 20} MiB")
    try:
        line.encode()
        entry = json.loads(line)
    except UnicodeEncodeError:
        raise InputError("not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {error}") from None
    if not isinstance(entry, dict):
        raise InputError("expected a JSON object")
    return entry
