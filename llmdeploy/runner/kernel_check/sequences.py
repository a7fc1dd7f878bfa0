"""The sequences in a made-up step, and the tables that tell attention or a delta net of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmdeploy.runner.kernel_check.calls import Call
from pallas_kernels.gpu_sizes import DECODE_TOKENS
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, SequenceTable

STEPS = 2  # of a check. The second reads the cache or the state that the first has written.
TIMED_DEPTH = 2048  # tokens that each sequence holds while attention is timed
# Long enough to be split over blocks, then empty, at a page's end, and in between.
_CHECKED_DEPTHS = (1100, 0, PAGE_SIZE - 1, 130, 5)
_CHECKED_CHUNK = 150  # tokens: more than any tile, and few enough for the reference


@dataclass(frozen=True)
class Sequences:
    counts: tuple[int, ...]  # new tokens of each, in every step
    depths: tuple[int, ...]  # tokens that each holds before the first step
    steps: int

    @classmethod
    def checked(cls, call: Call) -> Sequences:
        """One brings a chunk of a prompt if there is room, the others decode, and one row pads."""
        most, context = _limits(call)
        live = max(1, call.tokens - 1)
        others = min(most, live, len(_CHECKED_DEPTHS)) - 1
        chunk = 1 if call.tokens <= most else min(live - others, _CHECKED_CHUNK, context // STEPS)
        counts = (chunk, *[1] * others)
        pairs = zip(counts, _CHECKED_DEPTHS, strict=False)
        depths = [min(depth, context - STEPS * count) for count, depth in pairs]
        if "runs" in call.arguments:  # each family orders a state in its own way, so start afresh
            depths = [0] * len(counts)
        return cls(counts, tuple(depths), STEPS)

    @classmethod
    def timed(cls, call: Call) -> Sequences:
        """Small steps decode for every sequence, and large ones take one chunk of a prompt."""
        most, context = _limits(call)
        decodes = call.tokens <= DECODE_TOKENS and most > 1
        counts = (1,) * min(most, call.tokens) if decodes else (min(call.tokens, context),)
        depth = max(0, min(TIMED_DEPTH, context) - counts[0])
        return cls(counts, (depth,) * len(counts), 1)

    @property
    def pages(self) -> list[int]:
        pairs = zip(self.depths, self.counts, strict=True)
        return [-(-(depth + self.steps * count) // PAGE_SIZE) for depth, count in pairs]

    def positions(
        self, like: AttentionMetadata, heads: Heads, step: int, rows: int
    ) -> AttentionMetadata:
        """`rows` counts the tokens with their padding."""
        rng, size = np.random.default_rng(0), like.tile_tokens
        table = np.zeros(like.pages.shape, np.int32)
        owned = np.split(rng.permutation(sum(self.pages)), np.cumsum(self.pages)[:-1])
        for row, pages in zip(table, owned, strict=False):
            row[: len(pages)] = pages
        starts, tiles, slots = self._starts(step), list[Any](), list[int]()
        for sequence, (start, count) in enumerate(zip(starts, self.counts, strict=True)):
            for offset in range(0, count, size):
                first = len(slots) + offset
                tiles.append((first, min(size, count - offset), start + offset, sequence))
            places = np.arange(start, start + count)
            slots += list(table[sequence, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE)
        index = np.arange(heads.head_dim)
        angles = np.random.default_rng(step).uniform(0, 2 * np.pi, (rows, heads.head_dim))
        angles = angles[:, np.minimum(index, heads.partners)]
        signs = np.sign(index - heads.partners)
        is_padded = rows == like.slots.shape[0]
        arrays: dict[str, Any] = {
            "live": _padded([len(slots), len(tiles)], 2),
            "tiles": _padded(tiles, like.tiles.shape[0] if is_padded else len(tiles)),
            "pages": table,
            "slots": _padded(slots, rows),
            "cos": np.where(signs, np.cos(angles), 1).astype(np.float32),
            "sin": (np.sin(angles) * signs).astype(np.float32),
        }
        if like.horizons is not None:  # the first sequence's tokens are an image's
            arrays["horizons"] = _padded([starts[0] + self.counts[0] - 1], len(table))
        if like.starts is not None:
            arrays["starts"] = _padded(starts, len(table))
        return replace(like, **arrays)

    def runs(self, like: SequenceTable, step: int, owners: int) -> SequenceTable:
        counts, most = np.array(self.counts), like.table.shape[0]
        numbers = np.arange(len(counts))
        table = np.stack([counts.cumsum() - counts, counts, self._starts(step), numbers[::-1]], 1)
        table = _padded(table, most)
        table[len(counts) :, 0] = counts.sum()
        arrays: dict[str, Any] = {
            "live": _padded([counts.sum(), len(counts)], 2),
            "table": table,
            "owner": _padded(numbers.repeat(counts)[:owners], owners),
        }
        if like.kept is not None:
            arrays["kept"] = _padded(np.maximum(counts - 1, 1), most)
        return replace(like, **arrays)

    def _starts(self, step: int) -> list[int]:
        return [depth + step * n for depth, n in zip(self.depths, self.counts, strict=True)]


def _limits(call: Call) -> tuple[int, int]:
    """The most sequences that the call's tables hold, and the most tokens of one."""
    if at := call.arguments.get("at"):
        return at.pages.shape[0], at.pages.shape[1] * PAGE_SIZE
    return call.arguments["runs"].table.shape[0], TIMED_DEPTH + call.tokens


def _padded(values: Any, length: int) -> np.ndarray:
    array = np.asarray(values, np.int32)
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
