"""OpenAI's responses. Nothing is stored, so a client sends the whole conversation."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from llmdeploy.llm import LLM
from llmdeploy.serve.bodies import Body
from llmdeploy.serve.job import Job
from llmdeploy.serve.messages import Arguments, Content, Function, Role, effort_values
from llmdeploy.serve.protocols.blocks import Block, blocks
from llmdeploy.serve.protocols.generation import Generation, ResponseFormat, logprob_entries
from llmdeploy.text.chat import MAX_TURNS, Chat, Turn
from llmdeploy.text.dialects import Call, Json
from llmdeploy.text.prompting import Prompt

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Role = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: Arguments = ""
    output: Content = ""

    def turn(self) -> Turn:
        if self.type == "reasoning":
            return Turn("assistant", reasoning=self.content or self.summary)
        if self.type == "function_call":
            return Turn("assistant", calls=[(self.call_id, Call(self.name, self.arguments))])
        return (
            Turn(self.role, self.content)
            if self.type == "message"
            else Turn("tool", self.output, call_id=self.call_id)
        )


class _Text(Body):
    format: ResponseFormat = ResponseFormat()


class _Reasoning(Body):
    effort: str | None = None


class _Named(Body):
    type: Literal["function"]
    name: str


class Responses(Generation):
    named_events = True

    n: Literal[1] = 1
    input: Annotated[
        list[_Item], BeforeValidator(lambda v: [{"content": v}] if isinstance(v, str) else v)
    ] = Field(min_length=1, max_length=MAX_TURNS)
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: int = 0
    chat_template_kwargs: Json = {}

    def odds_wanted(self) -> int | None:
        return self.top_logprobs if "message.output_text.logprobs" in self.include else None

    def answer_format(self) -> ResponseFormat:
        return self.text.format

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        turns, choice = (
            [Turn("system", self.instructions)] if self.instructions else [],
            self.tool_choice,
        )
        for turn in (item.turn() for item in self.input):
            if (
                turns and turn.role == (last := turns[-1]).role == "assistant"
            ):  # items of one answer
                joined = (last.content + turn.content, last.reasoning + turn.reasoning)
                turns[-1] = Turn("assistant", *joined, [*last.calls, *turn.calls])
            else:
                turns.append(turn)
        chat = Chat(
            turns,
            [Function.model_validate(t).tool() for t in self.tools if t.get("type") == "function"],
            "required" if isinstance(choice, _Named) else choice,
            choice.name if isinstance(choice, _Named) else None,
            not self.parallel_tool_calls,
            effort_values(self.reasoning.effort) | self.chat_template_kwargs,
        )
        return [llm.prompter.of_chat(chat)]

    async def whole(self, job: Job) -> Json:
        return [event async for event in self.events(job)][-1]["response"]

    async def events(self, job: Job) -> AsyncIterator[Json]:
        numbers, output = count(), []

        def numbered(kind: str, content: Json) -> Json:
            return {"type": f"response.{kind}", "sequence_number": next(numbers), **content}

        response = {"id": f"resp_{job.id}", "object": "response", "created_at": job.created}
        response |= self.model_dump(
            include={"instructions", "tools", "tool_choice", "parallel_tool_calls"}
        )
        response |= {
            "model": job.llm.plan.name,
            "status": "in_progress",
            "output": [],
            "error": None,
        }
        for kind in ("created", "in_progress"):
            yield numbered(kind, {"response": response})
        first = 0  # of the pieces that the open block came from
        async for change, block in blocks(job):
            pieces = job.choices[0].pieces
            first = len(pieces) - 1 if change == "open" else first
            own = pieces[first:] if change == "close" else pieces[-1:] if change == "add" else []
            odds = logprob_entries(job.llm.tokenizer, own)
            output += [_item(block, odds) | {"status": "completed"}] * (change == "close")
            for kind, content in _changes(change, block, odds):
                yield numbered(kind, content | {"output_index": block.index})
        ending = _ending(job)
        yield numbered(ending["status"], {"response": response | ending | {"output": output}})


def _item(block: Block, odds: list[Json]) -> Json:
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {"id": f"fc_{block.id}", "type": "function_call", **call}
    part = {"type": _STREAMS[block.kind], "text": block.text}
    if block.kind == "reasoning":
        return {"id": f"rs_{block.id}", "type": "reasoning", "summary": [], "content": [part]}
    part_with_odds = part | {"annotations": [], "logprobs": odds}
    return {
        "id": f"msg_{block.id}",
        "type": "message",
        "role": "assistant",
        "content": [part_with_odds],
    }


def _changes(change: str, block: Block, odds: list[Json]) -> Iterator[tuple[str, Json]]:
    item, stream = (
        _item(replace(block, parts=[]) if change == "add" else block, odds),
        _STREAMS[block.kind],
    )
    where = {"item_id": item["id"], "content_index": 0}
    text = where | ({"logprobs": odds} if block.kind == "text" else {})
    parts = [where | {"part": part} for part in item.get("content", ())]
    if change == "open":
        yield (
            "output_item.added",
            {"item": item | {"status": "in_progress"} | ({"content": []} if parts else {})},
        )
        yield from (("content_part.added", part) for part in parts)
    elif change == "add":
        yield f"{stream}.delta", text | {"delta": block.parts[-1]}
    else:
        yield (
            f"{stream}.done",
            text
            | ({"text": block.text} if parts else {"arguments": block.text, "name": block.name}),
        )
        yield from (("content_part.done", part) for part in parts)
        yield "output_item.done", {"item": item | {"status": "completed"}}


def _ending(job: Job) -> Json:
    usage, pieces = job.usage(), job.choices[0].pieces
    cut = pieces[-1].finish == "length"
    thought = max((i + 1 for i, piece in enumerate(pieces) if piece.reasoning), default=0)
    return {
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "usage": {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": usage.prompt + usage.generated,
        },
        "timings": usage.timings(),
    }
