"""Estimates how likely a draft token is to be accepted, from how recent ones fared."""

from collections import defaultdict
from collections.abc import Callable

_DECAY = 0.97  # each new observation multiplies the weight of the earlier ones by this
_PRIOR_WEIGHT = 4.0  # the prior counts as so many observations
_SMOOTHING = 0.5  # keeps a ratio of two small counts near 1


class AcceptanceStats:
    """Counts are kept for each confidence, and under None for all draft tokens together."""

    def __init__(self, prior: Callable[[int | None], float]) -> None:
        self._prior = prior
        self._num_accepted: dict[int | None, float] = defaultdict(float)
        self._num_drafted: dict[int | None, float] = defaultdict(float)
        self._num_expected = 0.0  # how many would have been accepted if the priors were right

    def probability(self, confidence: int | None) -> float:
        # If drafts do worse than the priors say, that also lowers the estimate for a confidence
        # that has seldom been seen.
        versus_priors = (self._num_accepted[None] + _SMOOTHING) / (self._num_expected + _SMOOTHING)
        prior = self._prior(confidence) * min(1, versus_priors)
        num_accepted = self._num_accepted[confidence] + _PRIOR_WEIGHT * prior
        return num_accepted / (self._num_drafted[confidence] + _PRIOR_WEIGHT)

    def observe(self, confidence: int, accepted: bool) -> None:
        self._num_expected = self._num_expected * _DECAY + self._prior(confidence)
        for key in (confidence, None):
            self._num_accepted[key] = self._num_accepted[key] * _DECAY + int(accepted)
            self._num_drafted[key] = self._num_drafted[key] * _DECAY + 1
