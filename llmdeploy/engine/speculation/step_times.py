"""Estimates how long a decode step takes with a given number of draft tokens."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from llmdeploy.engine.sequence import SequenceState
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.model_plan import ModelPlan

_MAX_SLOWDOWN = 2  # a step that stalled counts as at most so many times its estimate
# After a step, each correction is multiplied by (measured / estimated) to the power of its rate.
_OVERALL_RATE = 0.3
_OVERALL_RATE_WITH_DRAFTS = 0.05
_BATCH_SIZE_RATE = 0.25
_DRAFT_COUNT_RATE = 0.1


class StepTimeEstimator:
    """It starts from the planner's prediction, and corrects that by what steps really take."""

    def __init__(self, plan: ModelPlan) -> None:
        costs = StepCosts(plan)

        @cache
        def predict(num_tokens: int, num_sequences: int, depth: int) -> float:
            return sum(costs.seconds(num_tokens, num_sequences, depth, every_logit=True).values())

        self._predict = predict
        self._overall_correction = 1.0
        # A step with draft tokens has two more corrections. The first is for its batch size, so
        # when one number of draft tokens turns out slow, the others are expected to be slow too.
        self._batch_size_corrections: dict[int, float] = defaultdict(lambda: 1.0)
        # The second is for its batch size and its exact number of draft tokens.
        self._draft_count_corrections: dict[tuple[int, int], float] = defaultdict(lambda: 1.0)

    def seconds(self, sequences: Sequence[SequenceState], num_draft_tokens: int) -> float:
        batch_size = len(sequences)
        mean_depth = sum(sequence.num_computed_tokens for sequence in sequences) // batch_size
        depth = 1 << mean_depth.bit_length()  # a power of two, so that few predictions are needed
        seconds = self._predict(batch_size + num_draft_tokens, batch_size, depth)
        seconds *= self._overall_correction
        if num_draft_tokens:
            seconds *= (
                self._batch_size_corrections[batch_size]
                * self._draft_count_corrections[batch_size, num_draft_tokens]
            )
        return seconds

    def observe(
        self, sequences: Sequence[SequenceState], num_draft_tokens: int, seconds: float
    ) -> None:
        ratio = min(_MAX_SLOWDOWN, seconds / self.seconds(sequences, num_draft_tokens))
        if not num_draft_tokens:
            self._overall_correction *= ratio**_OVERALL_RATE
            return
        batch_size = len(sequences)
        self._overall_correction *= ratio**_OVERALL_RATE_WITH_DRAFTS
        self._batch_size_corrections[batch_size] *= ratio**_BATCH_SIZE_RATE
        self._draft_count_corrections[batch_size, num_draft_tokens] *= ratio**_DRAFT_COUNT_RATE
