"""Decides which draft tokens a step verifies, so that speculation pays or costs next to nothing.

The model samples each token as it would have anyway, and a draft token is accepted if it is that
token. Speculation therefore changes the speed, and never the text.

The speculator learns how often draft tokens are accepted and how long steps take, and picks the
number of them that promises the most tokens a second. A drafter that takes time may also run when
it is not expected to pay, as long as there is credit for that. Otherwise a drafter that once did
badly would never be tried again.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.acceptance import AcceptanceStats
from llmdeploy.engine.speculation.draft_model import DraftModelDrafter
from llmdeploy.engine.speculation.drafter import Drafter, Drafts, DraftToken
from llmdeploy.engine.speculation.mtp import MtpDrafter
from llmdeploy.engine.speculation.ngram import NgramDrafter
from llmdeploy.engine.speculation.step_times import StepTimeEstimator
from llmdeploy.plans.model_plan import ModelPlan
lazy from llmdeploy.runner.startup import LoadedModel

_EXPLORATION_SHARE = 0.01  # this share of all time may go to drafting that is not expected to pay
_MAX_CREDIT_STEPS = 20  # the credit is capped at the time of so many steps without drafts
_MAX_UNREAD_TOKENS = 40  # a drafter that is further behind has a prefill to do first
# Acceptance rates lag behind the text, so a draft token that would barely pay is left out.
_ACCEPTANCE_DISCOUNT = 0.8
_ROUND_TIME_RATE = 0.2  # the weight of the latest round in the moving average

# For each draft token, the probability that it and all before it are accepted.
_Probabilities = Mapping[SequenceState, Sequence[float]]


class _Proposal(NamedTuple):
    start_position: int
    draft: Sequence[DraftToken]


class _Selection(NamedTuple):
    tokens_per_second: float
    owners: list[SequenceState]  # the sequence of each draft token that is selected


def make_speculator(loaded: LoadedModel) -> Speculator | None:
    plan = loaded.plan
    if not plan.speculation:
        return None
    drafter: Drafter
    if loaded.draft_sampler is None:
        drafter = NgramDrafter()
    elif loaded.draft_runner is None:
        drafter = MtpDrafter(loaded.runner, loaded.draft_sampler, plan.model.vocab_size)
    else:
        drafter = DraftModelDrafter(
            loaded.draft_runner, loaded.draft_sampler, plan.model.vocab_size
        )
    return Speculator(plan, drafter)


class Speculator:
    """Its methods take all the sequences of the coming step, and those must all be decoding."""

    def __init__(self, plan: ModelPlan, drafter: Drafter) -> None:
        self.drafter = drafter
        self._capacity = plan.capacity
        self._step_times = StepTimeEstimator(plan)
        # The statistics of all sequences together are the prior for each sequence's own.
        self._overall_stats = AcceptanceStats(drafter.prior_acceptance)
        self._sequence_stats: WeakKeyDictionary[SequenceState, AcceptanceStats] = (
            WeakKeyDictionary()
        )
        self._last_proposals: WeakKeyDictionary[SequenceState, _Proposal] = WeakKeyDictionary()
        self._credit_seconds = 0.0  # may be spent on drafting that is not expected to pay
        self._round_seconds = 0.0  # what the drafter takes for one more token of each sequence
        self._last_drafting_seconds = 0.0

    def wants_to_draft(self, sequences: Sequence[SequenceState]) -> bool:
        """Whether drafting is worth giving up async scheduling, to wait for the latest tokens."""
        max_lengths = self._max_draft_lengths(sequences)
        if not self.drafter.is_free:
            return bool(max_lengths)
        drafts = self.drafter.draft(max_lengths, lambda _: True)
        return any(self._lengths_to_verify(sequences, drafts).values())

    def propose(
        self,
        sequences: Sequence[SequenceState],
        allocate_pages: Callable[[SequenceState, int], int],
    ) -> dict[SequenceState, list[int]]:
        """Runs the drafter, and returns the draft tokens that are worth verifying.

        `allocate_pages` makes room for a sequence's draft, and returns how many tokens have room.
        """
        for sequence in sequences:
            self._score_last_proposal(sequence)
        max_lengths = self._max_draft_lengths(sequences)

        start_time = time.perf_counter()
        needs_prefill = not all(map(self._is_caught_up, max_lengths))
        max_lengths = {
            sequence: length
            for sequence, wanted in max_lengths.items()
            if (length := allocate_pages(sequence, wanted))
        }
        drafts = self.drafter.draft(
            max_lengths, lambda so_far: self._another_round_pays(sequences, so_far)
        )
        self._last_drafting_seconds = time.perf_counter() - start_time
        num_rounds = _num_rounds(drafts)
        if num_rounds and not needs_prefill:
            self._update_round_seconds(self._last_drafting_seconds / num_rounds)

        for sequence, draft in drafts.items():
            self._last_proposals[sequence] = _Proposal(len(sequence.tokens), draft)
        return {
            sequence: [drafted.token for drafted in drafts[sequence][:length]]
            for sequence, length in self._lengths_to_verify(sequences, drafts).items()
        }

    def record_step(
        self,
        sequences: Sequence[SequenceState],
        *,
        num_draft_tokens: int,
        num_accepted: int,
        seconds: float,
    ) -> None:
        """Learns from the step that followed `propose`. `seconds` excludes the drafting."""
        self._step_times.observe(sequences, num_draft_tokens, seconds)
        plain_step_seconds = self._step_times.seconds(sequences, 0)
        seconds_saved = 0.0
        if num_draft_tokens:
            seconds_saved = plain_step_seconds * (1 + num_accepted / len(sequences)) - seconds
        credit = self._credit_seconds + seconds_saved - self._last_drafting_seconds
        self._credit_seconds = min(credit, _MAX_CREDIT_STEPS * plain_step_seconds)

    def add_exploration_credit(self, step_seconds: float) -> None:
        self._credit_seconds += _EXPLORATION_SHARE * step_seconds

    def _stats(self, sequence: SequenceState) -> AcceptanceStats:
        if sequence not in self._sequence_stats:
            self._sequence_stats[sequence] = AcceptanceStats(self._overall_stats.probability)
        return self._sequence_stats[sequence]

    def _score_last_proposal(self, sequence: SequenceState) -> None:
        """Compares a draft with the text that followed, even where no step verified it."""
        proposal = self._last_proposals.pop(sequence, None)
        if proposal is None:
            return
        actual_tokens = sequence.tokens[proposal.start_position :]
        for drafted, actual in zip(proposal.draft, actual_tokens, strict=False):
            accepted = drafted.token == actual
            self._stats(sequence).observe(drafted.confidence, accepted)
            self._overall_stats.observe(drafted.confidence, accepted)
            if not accepted:
                break

    def _update_round_seconds(self, measured: float) -> None:
        if self._round_seconds:
            self._round_seconds += (measured - self._round_seconds) * _ROUND_TIME_RATE
        else:
            self._round_seconds = measured

    def _is_caught_up(self, sequence: SequenceState) -> bool:
        return self.drafter.num_unread_tokens(sequence) <= _MAX_UNREAD_TOKENS

    def _max_draft_lengths(self, sequences: Sequence[SequenceState]) -> dict[SequenceState, int]:
        """Returns the sequences to draft for, each with the most tokens that it may get."""
        candidates = [sequence for sequence in sequences if sequence.may_speculate]
        if not self.drafter.is_free and self._credit_seconds <= 0:
            candidates = [sequence for sequence in candidates if self._is_caught_up(sequence)]
            if not self._another_round_pays(sequences, dict.fromkeys(candidates, ())):
                return {}
        max_lengths = {}
        for sequence in candidates:
            max_length = min(self._capacity.draft_tokens, sequence.num_runnable_tokens - 1)
            if max_length > 0:
                max_lengths[sequence] = max_length
        return max_lengths

    def _lengths_to_verify(
        self, sequences: Sequence[SequenceState], drafts: Drafts
    ) -> dict[SequenceState, int]:
        selection = self._select(sequences, self._probabilities(drafts), drafting_seconds=0)
        return {sequence: selection.owners.count(sequence) for sequence in drafts}

    def _another_round_pays(self, sequences: Sequence[SequenceState], drafts: Drafts) -> bool:
        """Whether one more draft token for each sequence is expected to raise the throughput."""
        probabilities = self._probabilities(drafts)
        extended = {}
        for sequence, so_far in probabilities.items():
            all_accepted = so_far[-1] if so_far else 1
            extended[sequence] = [*so_far, all_accepted * self._stats(sequence).probability(None)]
        seconds_so_far = self._round_seconds * _num_rounds(drafts)
        with_round = self._select(sequences, extended, seconds_so_far + self._round_seconds)
        without_round = self._select(sequences, probabilities, seconds_so_far)
        return with_round.tokens_per_second > without_round.tokens_per_second

    def _probabilities(self, drafts: Drafts) -> _Probabilities:
        probabilities = {}
        for sequence, draft in drafts.items():
            stats = self._stats(sequence)
            singly = (stats.probability(drafted.confidence) for drafted in draft)
            probabilities[sequence] = list(accumulate(singly, mul))
        return probabilities

    def _select(
        self,
        sequences: Sequence[SequenceState],
        probabilities: _Probabilities,
        drafting_seconds: float,
    ) -> _Selection:
        """Takes the likeliest draft tokens, as many as give the highest expected throughput."""
        ranked = [
            (probability, sequence)
            for sequence, draft_probabilities in probabilities.items()
            for probability in draft_probabilities
        ]
        ranked.sort(key=itemgetter(0), reverse=True)
        num_spare_rows = self._capacity.steps[-1].logit_rows - len(sequences)
        gains = (_ACCEPTANCE_DISCOUNT * probability for probability, _ in ranked[:num_spare_rows])
        # Item n of each of these is for a step with the n likeliest draft tokens.
        expected_tokens = accumulate(gains, initial=float(len(sequences)))
        throughputs = [
            num_tokens / (drafting_seconds + self._step_times.seconds(sequences, num_draft_tokens))
            for num_draft_tokens, num_tokens in enumerate(expected_tokens)
        ]
        best = max(throughputs)
        return _Selection(best, [sequence for _, sequence in ranked[: throughputs.index(best)]])


def _num_rounds(drafts: Drafts) -> int:
    return max(map(len, drafts.values()), default=0)
