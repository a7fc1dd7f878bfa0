"""OpenAI's responses. Nothing is stored, so a client sends the whole conversation."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import Conversation, effort_values
from llmdeploy.serve.bodies import Body, Many, explain, names
from llmdeploy.serve.job import Job
from llmdeploy.serve.protocols.blocks import Block, blocks
from llmdeploy.serve.protocols.formats import ResponseFormat
from llmdeploy.serve.protocols.generation import ChatGeneration, logprob_entries
from llmdeploy.serve.protocols.responses_input import InputItem, Offered, offered_tools, turns_of
from llmdeploy.text.chat import Chat, Turn
from llmdeploy.text.dialects import Json
from llmdeploy.text.reply_grammar import Format

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Text(Body):
    format: ResponseFormat = ResponseFormat()
    verbosity: str | None = None


class _Reasoning(Body):
    ignored = names("summary generate_summary")  # all of the reasoning is returned
    neutral = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class _Named(Body):
    type: Literal["function", "custom"]
    name: str


class Responses(ChatGeneration):
    named_events = True
    # max_tool_calls counts calls of hosted tools. A prompt that is too long is refused, never cut.
    ignored = ChatGeneration.ignored | names("stream_options max_tool_calls truncation")

    n: Literal[1] = 1
    input: Annotated[
        Conversation[InputItem],
        BeforeValidator(lambda v: [{"content": v}] if isinstance(v, str) else v),
    ]
    instructions: str | None = None
    tools: Many[Json] = []
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Many[str] = []  # the rest are parts of items that are never made
    top_logprobs: int = 0

    def odds_wanted(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def formats(self) -> dict[str, Format]:
        return super().formats() | {"text.format": self.text.format.wanted}

    @cached_property
    def _offered(self) -> dict[str, Offered]:
        try:
            return {each.tool.name: each for each in offered_tools(self.tools)}
        except ValidationError as error:
            raise InputError(f"tools: {explain(error)[1]['error']['message']}") from None

    def chat(self) -> Chat:
        choice = self.tool_choice
        system = [Turn("system", self.instructions)] if self.instructions else []
        values = self.text.model_dump(include={"verbosity"}, exclude_none=True)
        return Chat(
            turns=system + turns_of(self.input),
            tools=[each.tool for each in self._offered.values()],
            tool_choice="required" if isinstance(choice, _Named) else choice,
            named_tool=choice.name if isinstance(choice, _Named) else None,
            one_call=not self.parallel_tool_calls,
            template_values=values
            | effort_values(self.reasoning.effort)
            | self.chat_template_kwargs,
        )

    async def answer(self, job: Job) -> Json:
        async for event in self.events(job):
            last = event
        return last["response"]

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
            offered = self._offered.get(block.name)
            if change == "close":
                output.append(_item(block, odds, offered) | {"status": "completed"})
            for kind, content in _changes(change, block, odds, offered):
                yield numbered(kind, content | {"output_index": block.index})
        ending = _ending(job)
        yield numbered(ending["status"], {"response": response | ending | {"output": output}})


def _item(block: Block, odds: Any, offered: Offered | None) -> Json:
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": offered.name if offered else block.name}
        if offered and offered.namespace:
            call["namespace"] = offered.namespace
        if offered and offered.is_custom:
            text = offered.custom_input(block.text)
            return {"id": f"ctc_{block.id}", "type": "custom_tool_call", **call, "input": text}
        return {"id": f"fc_{block.id}", "type": "function_call", **call, "arguments": block.text}
    part = {"type": _STREAMS[block.kind], "text": block.text}
    if block.kind == "reasoning":
        return {"id": f"rs_{block.id}", "type": "reasoning", "summary": [], "content": [part]}
    part_with_odds: Json = part | {"annotations": [], "logprobs": odds}
    return {
        "id": f"msg_{block.id}",
        "type": "message",
        "role": "assistant",
        "content": [part_with_odds],
    }


def _changes(
    change: str, block: Block, odds: Any, offered: Offered | None
) -> Iterator[tuple[str, Json]]:
    # Only the new part of a text is wanted, and a call comes in one part.
    item = _item(
        replace(block, parts=block.parts[-1:]) if change == "add" else block, odds, offered
    )
    is_custom = item["type"] == "custom_tool_call"
    stream = "custom_tool_call_input" if is_custom else _STREAMS[block.kind]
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
        yield f"{stream}.delta", text | {"delta": item["input"] if is_custom else block.parts[-1]}
    else:
        call: Json = {key: item[key] for key in ("name", "arguments", "input") if key in item}
        yield f"{stream}.done", text | (call or {"text": block.text})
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
