"""How many tokens of prompts go into a step, so that it takes about `TARGET_SECONDS`.

Every stream, and every new request, waits for the step that is running. But a small step reads all
weights for few tokens, so a slow model gets the smallest step that is still efficient instead.
"""

from collections.abc import Callable, Sequence
from functools import cache

from llmdeploy.engine.sequence import SequenceState
from pallas_kernels.arithmetic import round_up

TARGET_SECONDS = 0.5
# The least share of the largest step's throughput that a step keeps.
_MIN_EFFICIENCY = 0.9
_MIN_EFFICIENCY_BESIDE_STREAMS = 0.6
_TOKEN_MULTIPLE = 16
_DEPTH_MULTIPLE = 512  # depths are rounded up, so that few predictions are needed
_CORRECTION_RATE = 0.3
_MAX_SLOWDOWN = 2  # a step that stalled counts as at most so many times its estimate

# The planner's prediction, in seconds, for a step's tokens, its sequences and their depth.
Predictor = Callable[[int, int, int], float]


class StepBudget:
    def __init__(self, predict: Predictor, max_tokens: int, *, has_one_slot: bool = False) -> None:
        self._has_one_slot = has_one_slot
        self._predict = cache(predict)
        self._max_tokens = max_tokens
        self._sizes = _sizes_up_to(max_tokens)
        self._correction = 1.0  # what steps really take, over their prediction

    def prefill_tokens(
        self, prompt: SequenceState, decoding: Sequence[SequenceState], is_alone: bool
    ) -> int:
        """Returns the prompt's tokens in a step that it shares only with the decoding sequences.

        Cutting a prompt elsewhere can change the last bits of its logits. So a request that is
        alone goes by the prediction only, and its seed gives the same text every time.
        """
        if self._has_one_slot:  # no other request could use the time between steps
            return self._max_tokens
        depth = _rounded_depth(prompt.num_computed_tokens)
        seconds = TARGET_SECONDS if is_alone else TARGET_SECONDS / self._correction
        seconds -= self._decode_seconds(decoding)
        efficiency = _MIN_EFFICIENCY_BESIDE_STREAMS if decoding else _MIN_EFFICIENCY
        min_throughput = efficiency * self._max_tokens / self._predict(self._max_tokens, 1, depth)
        for size in reversed(self._sizes):
            if size / self._predict(size, 1, depth) < min_throughput and size < self._max_tokens:
                break
            tokens = size
            if self._predict(size, 1, depth) <= seconds:
                break
        return tokens

    def observe(
        self, prefills: Sequence[tuple[int, int]], decoding: Sequence[SequenceState], seconds: float
    ) -> None:
        """Learns from a step. `prefills` has the tokens and the start of each prompt's chunk."""
        num_tokens = sum(tokens for tokens, _ in prefills)
        depth = sum(tokens * start for tokens, start in prefills) // num_tokens
        size = next(size for size in self._sizes if size >= num_tokens)
        if num_tokens < _TOKEN_MULTIPLE:
            return
        predicted = self._predict(size, 1, _rounded_depth(depth)) * num_tokens / size
        estimate = self._correction * (predicted + self._decode_seconds(decoding))
        self._correction *= min(_MAX_SLOWDOWN, seconds / estimate) ** _CORRECTION_RATE

    def _decode_seconds(self, decoding: Sequence[SequenceState]) -> float:
        """What they add to a step that reads the weights anyway."""
        if not decoding:
            return 0
        mean_depth = sum(sequence.num_computed_tokens for sequence in decoding) // len(decoding)
        count = 1 << (len(decoding) - 1).bit_length()
        seconds = self._predict(count, count, _rounded_depth(mean_depth)) - self._predict(1, 1, 0)
        return max(0, seconds) * len(decoding) / count


def _sizes_up_to(max_tokens: int) -> list[int]:
    """Each is about a quarter more than the one before."""
    sizes = []
    size = _TOKEN_MULTIPLE
    while size < max_tokens:
        sizes.append(size)
        size += max(_TOKEN_MULTIPLE, 1 << (size.bit_length() - 3))
    return [*sizes, max_tokens]


def _rounded_depth(depth: int) -> int:
    multiple = max(_DEPTH_MULTIPLE, (1 << depth.bit_length()) // 8)
    return round_up(depth + 1, multiple)
