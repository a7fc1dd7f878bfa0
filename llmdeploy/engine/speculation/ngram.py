"""Drafts by prompt lookup: the text goes on as it did after the longest earlier match."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.drafter import Drafts, DraftToken

_MAX_MATCH_LENGTH = 24
# A draft token's confidence is the number of these lengths that the match before it exceeds.
_CONFIDENCE_LENGTHS = (1, 2, 3, 5, 9, 19)
_PRIOR_BY_CONFIDENCE = (0.25, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95)
_OVERALL_PRIOR = 0.6


class NgramDrafter:
    is_free = True

    def __init__(self) -> None:
        # Each sequence's tokens as an array, so that only the new ones have to be converted.
        self._token_arrays: WeakKeyDictionary[SequenceState, np.ndarray] = WeakKeyDictionary()

    def prior_acceptance(self, confidence: int | None) -> float:
        return _OVERALL_PRIOR if confidence is None else _PRIOR_BY_CONFIDENCE[confidence]

    def num_unread_tokens(self, sequence: SequenceState) -> int:
        return 0

    def draft(
        self, max_lengths: Mapping[SequenceState, int], should_continue: Callable[[Drafts], bool]
    ) -> Drafts:
        return {
            sequence: _continue_match(self._token_array(sequence), max_length)
            for sequence, max_length in max_lengths.items()
        }

    def _token_array(self, sequence: SequenceState) -> np.ndarray:
        known = self._token_arrays.get(sequence, np.zeros(0, np.int64))
        tokens = np.append(known, np.array(sequence.tokens[len(known) :], np.int64))
        self._token_arrays[sequence] = tokens
        return tokens


def _continue_match(tokens: np.ndarray, max_length: int) -> list[DraftToken]:
    match_ends, match_length = _longest_suffix_matches(tokens)
    if not match_length:
        return []
    following = tokens[match_ends[-1] + 1 :][:max_length]
    draft = []
    # If the text ends before the draft is full, it is in a short loop, which `resize` repeats.
    for index, token in enumerate(np.resize(following, max_length).tolist()):
        if token < 0:  # a negative id stands for part of an image
            break
        draft.append(DraftToken(token, bisect_left(_CONFIDENCE_LENGTHS, match_length + index)))
    return draft


def _longest_suffix_matches(tokens: np.ndarray) -> tuple[np.ndarray, int]:
    """Finds the longest suffix that also occurs earlier. Returns where it ends, and its length."""
    ends = np.arange(len(tokens) - 1)
    length = 0
    while length < min(_MAX_MATCH_LENGTH, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends = longer
        length += 1
    return ends, length
