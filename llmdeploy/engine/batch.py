"""One step's input as a single int32 array, so that it reaches the device in one transfer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmdeploy.planner.plan import StepShape

FIELDS = (
    "count",
    "position",
    "slot",
    "rows",
    "drafted",
    "accepted",
    "rejected",
    "shift",
    "columns",
    "within",
)


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence. Token -1 - i is the one last drawn for row i."""

    tokens: Sequence[int]
    position: int
    slot: int
    pages: Sequence[int]
    rows: int = 1  # its last tokens, whose logits are wanted
    drafted: int = 0  # its last tokens, which may yet be rejected
    accepted: int = 0  # of those in the sequence's run before
    rejected: int = 0
    shift: int = 0  # from a position in the cache to that for RoPE, which an image advances less
    # A run is all text, or all of one image: its embeddings, its width, and its tokens before.
    embeddings: np.ndarray | None = None
    columns: int = 0
    within: int = 0

    @property
    def count(self) -> int:
        return len(self.tokens)


def packed_size(shape: StepShape, pages: int) -> int:
    return (
        shape.tokens * (1 + shape.pictured) + shape.rows + shape.sequences * (len(FIELDS) + pages)
    )


def split(packed: Any, shape: StepShape) -> tuple[Any, Any, Any, Any, Any]:
    """Views: tokens, each row's token, the sequences' fields and pages, and embeddings' bits."""
    first, second = shape.tokens + shape.rows, len(packed) - shape.tokens * shape.pictured
    table, count = packed[first:second].reshape(shape.sequences, -1), len(FIELDS)
    embeddings = packed[second:].reshape(shape.tokens, shape.pictured)
    return (
        packed[: shape.tokens],
        packed[shape.tokens : first],
        table[:, :count],
        table[:, count:],
        embeddings,
    )


def pack(runs: Sequence[Run], shape: StepShape, pages: int) -> np.ndarray:
    packed = np.zeros(packed_size(shape, pages), np.int32)
    tokens, rows, fields, tables, embeddings = split(packed, shape)
    end = row = 0
    for i, run in enumerate(runs):
        if run.embeddings is None:
            tokens[end : end + run.count] = run.tokens
        else:
            embeddings[end : end + run.count] = run.embeddings.view(np.int32)
        end += run.count
        rows[row : row + run.rows] = range(end - run.rows, end)
        row += run.rows
        fields[i] = [getattr(run, name) for name in FIELDS]
        tables[i, : len(run.pages)] = run.pages
    return packed
