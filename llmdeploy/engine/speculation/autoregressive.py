"""The loop that the draft model and the MTP layer share: one forward pass for each draft token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.drafter import Drafts, DraftToken
from llmdeploy.runner.batch import SequenceChunk
lazy from llmdeploy.runner.draft_sampler import DraftSampler
lazy from llmdeploy.runner.model_runner import ModelRunner

_OVERALL_PRIOR = 0.7
_PRIOR_AT_LOWEST_CONFIDENCE = 0.25
_PRIOR_PER_CONFIDENCE_LEVEL = 0.17


class AutoregressiveDrafter(ABC):
    is_free = False
    runs_mtp_steps: ClassVar[bool]

    def __init__(self, runner: ModelRunner, sampler: DraftSampler, target_vocab_size: int) -> None:
        """The target is the model that verifies the drafts."""
        self._runner = runner
        self._sampler = sampler
        self._max_token = target_vocab_size - 1

    def prior_acceptance(self, confidence: int | None) -> float:
        if confidence is None:
            return _OVERALL_PRIOR
        return _PRIOR_AT_LOWEST_CONFIDENCE + _PRIOR_PER_CONFIDENCE_LEVEL * confidence

    def draft(
        self, max_lengths: Mapping[SequenceState, int], should_continue: Callable[[Drafts], bool]
    ) -> Drafts:
        drafts: dict[SequenceState, list[DraftToken]] = {sequence: [] for sequence in max_lengths}
        while True:
            unfinished = [
                sequence for sequence, draft in drafts.items() if len(draft) < max_lengths[sequence]
            ]
            if not unfinished:
                return drafts
            chunks = [
                self._next_chunk(sequence, [drafted.token for drafted in drafts[sequence]])
                for sequence in unfinished
            ]
            shape = self._runner.shape_for(chunks, self.runs_mtp_steps)
            sampled = self._sampler(self._runner.forward(shape, chunks))
            for sequence, (token, confidence) in zip(unfinished, sampled, strict=False):
                drafts[sequence].append(DraftToken(min(token, self._max_token), confidence))
            if not should_continue(drafts):
                return drafts

    @abstractmethod
    def _next_chunk(self, sequence: SequenceState, draft_tokens: Sequence[int]) -> SequenceChunk:
        """Returns the chunk whose logits predict the token after the sequence and the draft."""
