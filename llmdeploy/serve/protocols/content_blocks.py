"""Groups a reply into content blocks, as Anthropic's Messages and OpenAI's Responses stream it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from llmdeploy.serve.job import Job, new_id
from llmdeploy.text.detokenizer import ReplyDelta

BlockKind = Literal["reasoning", "text", "tool_call"]
BlockChange = Literal["start", "delta", "stop"]


@dataclass
class ContentBlock:
    """A run of reasoning, a run of the answer's text, or one tool call."""

    index: int
    kind: BlockKind
    tool_name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a tool call, this is the JSON of its arguments."""
        return "".join(self.parts)


async def stream_content_blocks(job: Job) -> AsyncIterator[tuple[BlockChange, ContentBlock]]:
    """Yields each block as it starts, grows and stops. At a `delta`, its last part is the new text.

    There is always at least one block.
    """
    block: ContentBlock | None = None
    async for _, delta in job.deltas():
        for kind, tool_name, text in _additions(delta):
            if block is None or block.kind != kind or kind == "tool_call":
                if block:
                    yield "stop", block
                block = ContentBlock(block.index + 1 if block else 0, kind, tool_name)
                yield "start", block
            block.parts.append(text)
            yield "delta", block
    if block is None:
        block = ContentBlock(0, "text")
        yield "start", block
    yield "stop", block


def _additions(delta: ReplyDelta) -> Iterator[tuple[BlockKind, str, str]]:
    """Yields the kind, the tool's name and the text of each thing that one token adds."""
    if delta.reasoning:
        yield "reasoning", "", delta.reasoning
    if delta.text:
        yield "text", "", delta.text
    for call in delta.tool_calls:
        yield "tool_call", call.name, call.arguments
