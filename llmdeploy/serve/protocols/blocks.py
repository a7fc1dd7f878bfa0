"""An answer as a run of blocks that open, grow and close, as two of the APIs stream it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from llmdeploy.serve.job import Job, new_id


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


async def blocks(job: Job) -> AsyncIterator[tuple[Literal["open", "add", "close"], Block]]:
    """After `add`, the new text is the block's last part."""
    block: Block | None = None
    async for _, piece in job.pieces():
        additions: list = [("reasoning", "", piece.reasoning), ("text", "", piece.text)]
        for kind, name, text in additions + [("call", c.name, c.arguments) for c in piece.calls]:
            if not text:
                continue
            if not block or block.kind != kind or kind == "call":
                if block:
                    yield "close", block
                block = Block(block.index + 1 if block else 0, kind, name)
                yield "open", block
            block.parts.append(text)
            yield "add", block
    if not block:
        yield "open", (block := Block(0, "text"))
    yield "close", block
