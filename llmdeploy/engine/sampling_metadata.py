"""Fills the sampler's input from the requests in a step: settings, penalties and grammar masks.

`runner/sampling_metadata.py` defines the arrays. To add a sampler, see docs/extending.md.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from llmdeploy.engine.request import Request
from llmdeploy.engine.scheduler import Batch
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.runner.batch import SequenceChunk
from llmdeploy.runner.sampling_metadata import (
    ALL_ALLOWED,
    MAX_LOGIT_ADJUSTMENTS,
    LogitAdjustments,
    RowSettings,
    SamplingMetadata,
    empty_logit_adjustments,
    empty_settings,
    mask_words,
)
from llmdeploy.spec.recipe import PENALTY_WINDOW

MAX_LOGIT_BIASES = MAX_LOGIT_ADJUSTMENTS - PENALTY_WINDOW
_MAX_TOP_K = 1 << 24  # float32 holds every integer up to here
# Beyond these two limits float32 overflows, and the result would be no different.
_MIN_REPEAT_PENALTY = 1e-20  # a repeated token already outweighs all others
_MIN_LOGIT_BIAS = -1e30  # the token is already never sampled


def build_sampling_metadata(
    batch: Batch, num_rows: int, grammar_masks: np.ndarray | None
) -> SamplingMetadata:
    """The masks come from `build_grammar_masks`, which the engine may run on another thread."""
    settings = _settings(batch, num_rows)
    has_adjustments = RowSettings(*settings.T).has_logit_adjustments.any()
    return SamplingMetadata(
        settings=settings,
        logit_adjustments=_logit_adjustments(batch, num_rows) if has_adjustments else None,
        grammar_masks=grammar_masks,
    )


def build_grammar_masks(batch: Batch, num_rows: int, vocab_size: int) -> np.ndarray | None:
    if not any(sequence.grammar for sequence, _ in batch):
        return None
    masks = np.full((num_rows, mask_words(vocab_size)), ALL_ALLOWED, np.int32)
    first_row = 0
    for sequence, chunk in batch:
        end_row = first_row + chunk.logit_rows
        if sequence.grammar and end_row > first_row and not sequence.has_ended:
            sequence.grammar.fill_bitmasks(masks[first_row:end_row], chunk.draft_tokens)
        first_row = end_row
    return masks


def _logit_rows(batch: Batch) -> Iterator[tuple[SequenceState, SequenceChunk, int]]:
    """Yields the owner of each row of logits, and how many draft tokens come before that row."""
    for sequence, chunk in batch:
        for draft_index in range(chunk.logit_rows):
            yield sequence, chunk, draft_index


def _settings(batch: Batch, num_rows: int) -> np.ndarray:
    rows: list[float] = []
    uniforms = []
    for sequence, chunk in batch:
        if not sequence.row_settings:
            sequence.row_settings = _row_settings(sequence.request)
        end = chunk.start_position + len(chunk.tokens)
        for position in range(end - chunk.logit_rows + 1, end + 1):
            rows += sequence.row_settings
            uniforms.append(sequence.uniform(position))
    table = empty_settings(num_rows)
    table.reshape(-1)[: len(rows)] = rows
    RowSettings(*table.T).uniform[: len(uniforms)] = uniforms
    return table


def _row_settings(request: Request) -> list[float]:
    sampling = request.sampling
    settings = RowSettings(
        is_live=True,
        has_logit_adjustments=_has_logit_adjustments(request),
        top_k=min(sampling.top_k, _MAX_TOP_K),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        uniform=0,  # each row has its own
    )
    return list(map(float, settings))


def _has_logit_adjustments(request: Request) -> bool:
    sampling = request.sampling
    return bool(
        request.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repeat_penalty != 1
    )


def _logit_adjustments(batch: Batch, num_rows: int) -> np.ndarray:
    table = empty_logit_adjustments(num_rows)
    for row, (sequence, chunk, draft_index) in enumerate(_logit_rows(batch)):
        adjustments = _row_adjustments(sequence, chunk.draft_tokens[:draft_index])
        table[row, :, : len(adjustments.tokens)] = adjustments
    return table


def _row_adjustments(sequence: SequenceState, draft_tokens: Sequence[int]) -> LogitAdjustments:
    """Returns the penalties and biases for the token that follows the sequence and the draft."""
    sampling = sequence.request.sampling
    recent = [*sequence.tokens[-PENALTY_WINDOW:], *draft_tokens][-PENALTY_WINDOW:]
    biases = {
        token: max(bias, _MIN_LOGIT_BIAS) for token, bias in sequence.request.logit_bias.items()
    }

    # OpenAI's penalties see only the generated tokens.
    if sampling.presence_penalty or sampling.frequency_penalty:
        num_generated = len(sequence.output.tokens) + len(draft_tokens)
        for token, count in Counter(_last(recent, num_generated)).items():
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            biases[token] = biases.get(token, 0) - penalty

    # llama.cpp's repeat penalty sees the prompt too.
    repeated: set[int] = set()
    if sampling.repeat_penalty != 1:
        repeated.update(_last(recent, sampling.repeat_last_n))
    repeat_penalty = max(sampling.repeat_penalty, _MIN_REPEAT_PENALTY)

    tokens = list(biases.keys() | repeated)
    return LogitAdjustments(
        tokens=tokens,
        repeat_penalties=[repeat_penalty if token in repeated else 1 for token in tokens],
        biases=[biases.get(token, 0) for token in tokens],
    )


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count else []
