"""The sampler's input: NumPy arrays that say how to sample each row of a step's logits.

`engine/sampling_metadata.py` fills them from the requests, so this module imports no JAX.
To add a sampler, see docs/extending.md.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llmdeploy.spec.recipe import PENALTY_WINDOW
from pallas_kernels.arithmetic import ceil_div

# The sampler returns this instead of a token for a row whose logits are NaN or infinite.
NAN_TOKEN = -1
# A row can adjust the logit of each token that the penalties see, and 1,024 more for `logit_bias`.
MAX_LOGIT_ADJUSTMENTS = PENALTY_WINDOW + 1024
NO_TOKEN = -1  # pads a row's logit adjustments
MASK_WORD_BITS = 32
ALL_ALLOWED = -1  # a word of a grammar mask with every bit set


class RowSettings(NamedTuple):
    """The columns of `SamplingMetadata.settings`.

    On the host each field is a number for one row. On the device it is a float32 array [rows].
    """

    is_live: Any  # false in the rows that only pad the step
    has_logit_adjustments: Any
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any
    uniform: Any  # the random number in [0, 1) that picks the token


class LogitAdjustments(NamedTuple):
    """Changes to the logits of single tokens. The fields are parallel arrays."""

    tokens: Any
    repeat_penalties: Any  # each divides a positive logit, or multiplies a negative one
    biases: Any  # each is added after the repeat penalty


@dataclass(frozen=True, kw_only=True)
class SamplingMetadata:
    """An array that would change nothing is None, and is not sent to the device."""

    settings: np.ndarray  # float32 [rows, RowSettings]
    # float32 [rows, LogitAdjustments, MAX_LOGIT_ADJUSTMENTS]
    logit_adjustments: np.ndarray | None = None
    # int32 [rows, mask_words], with a bit set for each token that the row's grammar allows
    grammar_masks: np.ndarray | None = None


def empty_settings(num_rows: int) -> np.ndarray:
    return np.zeros((num_rows, len(RowSettings._fields)), np.float32)


def empty_logit_adjustments(num_rows: int) -> np.ndarray:
    shape = (num_rows, len(LogitAdjustments._fields), MAX_LOGIT_ADJUSTMENTS)
    return np.full(shape, NO_TOKEN, np.float32)


def mask_words(vocab_size: int) -> int:
    """The number of int32 words in one row's grammar mask."""
    return ceil_div(vocab_size, MASK_WORD_BITS)
