"""What decides each row's token, as arrays for the device. Imports no JAX."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from llmdeploy.engine.request import Request
from llmdeploy.engine.scheduler import Entry
from llmdeploy.spec.recipe import PENALTY_WINDOW

MAX_LOGIT_BIASES = 1024
NUDGES = PENALTY_WINDOW + MAX_LOGIT_BIASES  # tokens of one row whose logits can be changed
# Past these, float32 overflows. A repeated token already outweighs all others at the first, and a
# token is never drawn at the second.
_LEAST_REPEAT_PENALTY, _LEAST_BIAS = 1e-20, -1e30
SETTINGS = ("live", "nudged", "top_k", "temperature", "top_p", "min_p", "uniform")


def _rows(entries: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
    """Each row's entry, and how many tokens of its draft come before it."""
    return ((entry, i) for entry in entries for i in range(entry.run.logit_rows))


def _is_nudged(request: Request) -> bool:
    s = request.sampling
    return bool(
        request.logit_bias or s.presence_penalty or s.frequency_penalty or s.repeat_penalty != 1
    )


def settings(entries: Sequence[Entry], rows: int) -> np.ndarray:
    """float32 [rows, SETTINGS]."""
    table = np.zeros((rows, len(SETTINGS)), np.float32)
    for row, (entry, i) in enumerate(_rows(entries)):
        request, run, s = entry.request, entry.run, entry.request.sampling
        uniform = request.uniform(run.start_position + run.num_tokens - run.logit_rows + 1 + i)
        table[row] = (
            1,
            _is_nudged(request),
            min(s.top_k, 1 << 24),
            s.temperature,
            s.top_p,
            s.min_p,
            uniform,
        )
    return table


def nudges(entries: Sequence[Entry], rows: int) -> np.ndarray | None:
    """float32 [rows, 3, NUDGES]: tokens, or -1; what divides their logits; what is then added."""
    if not any(_is_nudged(entry.request) for entry in entries):
        return None
    table = np.full((rows, 3, NUDGES), -1, np.float32)
    for row, (entry, i) in enumerate(_rows(entries)):
        request, s = entry.request, entry.request.sampling
        recent = [*request.tokens[-PENALTY_WINDOW:], *entry.draft[:i]][-PENALTY_WINDOW:]
        drawn = len(request.tokens) + i - len(request.prompt)
        counts = Counter(
            recent[max(0, len(recent) - drawn) :]
            if s.presence_penalty or s.frequency_penalty
            else ()
        )
        repeated = set(
            recent[max(0, len(recent) - s.repeat_last_n) :] if s.repeat_penalty != 1 else ()
        )
        added = {t: -s.presence_penalty - n * s.frequency_penalty for t, n in counts.items()}
        tokens = list(added.keys() | repeated | request.logit_bias.keys())
        penalty = max(s.repeat_penalty, _LEAST_REPEAT_PENALTY)
        table[row, :, : len(tokens)] = (
            tokens,
            [penalty if token in repeated else 1 for token in tokens],
            [added.get(t, 0) + max(request.logit_bias.get(t, 0), _LEAST_BIAS) for t in tokens],
        )
    return table


def masks(entries: Sequence[Entry], rows: int, vocabulary: int) -> np.ndarray | None:
    """int32 [rows, words], with a bit set for each token that the row's grammar allows."""
    if not any(entry.request.grammar for entry in entries):
        return None
    table, row = np.full((rows, mask_words(vocabulary)), -1, np.int32), 0
    for entry in entries:
        if entry.request.grammar and entry.run.logit_rows and not entry.request.ended:
            entry.request.grammar.fill(table[row : row + entry.run.logit_rows], entry.draft)
        row += entry.run.logit_rows
    return table


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)
