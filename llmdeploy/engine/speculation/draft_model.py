"""Drafts with a smaller model that has the same vocabulary.

The draft model has a KV cache of its own, but uses the target model's slots and page numbers in it.
It prefills a prompt only when it is first asked to draft for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakSet

from llmdeploy.engine.prefix_tree import Page
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.autoregressive import AutoregressiveDrafter
from llmdeploy.runner.batch import SequenceChunk
from pallas_kernels.heads import PAGE_SIZE
lazy from llmdeploy.runner.draft_sampler import DraftSampler
lazy from llmdeploy.runner.model_runner import ModelRunner


@dataclass
class _Progress:
    """How far the draft model has come in one sequence."""

    num_preemptions: int  # of the sequence; after another one, its slot and pages have changed
    num_computed_tokens: int  # without draft tokens
    last_num_draft_tokens: int = 0  # in its latest chunk; the next chunk rejects them all


class DraftModelDrafter(AutoregressiveDrafter):
    runs_mtp_steps = False

    def __init__(self, runner: ModelRunner, sampler: DraftSampler, target_vocab_size: int) -> None:
        super().__init__(runner, sampler, target_vocab_size)
        self._rollback_limit = runner.plan.model.rollback_limit
        self._progress_by_sequence: WeakKeyDictionary[SequenceState, _Progress] = (
            WeakKeyDictionary()
        )
        self._computed_pages: WeakSet[Page] = WeakSet()  # full in the draft model's cache too

    def num_unread_tokens(self, sequence: SequenceState) -> int:
        return len(sequence.tokens) - self._progress(sequence).num_computed_tokens

    def _progress(self, sequence: SequenceState) -> _Progress:
        progress = self._progress_by_sequence.get(sequence)
        if progress is None or progress.num_preemptions != sequence.num_preemptions:
            progress = _Progress(sequence.num_preemptions, self._num_cached_tokens(sequence))
            self._progress_by_sequence[sequence] = progress
        return progress

    def _num_cached_tokens(self, sequence: SequenceState) -> int:
        """Returns how much of the target model's prefix cache hit the draft model has too."""
        if self._rollback_limit is not None:  # it would need state checkpoints, and has none
            return 0
        num_tokens = 0
        for page in sequence.pages[: sequence.num_resumed_tokens // PAGE_SIZE]:
            if page not in self._computed_pages:
                break
            num_tokens += PAGE_SIZE
        return num_tokens

    def _next_chunk(self, sequence: SequenceState, draft_tokens: Sequence[int]) -> SequenceChunk:
        if not draft_tokens:
            self._prefill(sequence)
            return self._read_tokens(sequence, self.num_unread_tokens(sequence))
        # A recurrent state does not take in draft tokens, so each round runs the whole draft again.
        tokens = draft_tokens if self._rollback_limit == 0 else draft_tokens[-1:]
        draft_end = self._progress(sequence).num_computed_tokens + len(draft_tokens)
        return self._make_chunk(
            sequence, tokens, start_position=draft_end - len(tokens), num_draft_tokens=len(tokens)
        )

    def _prefill(self, sequence: SequenceState) -> None:
        """Runs the sequence alone until its unread tokens fit its share of a full batch."""
        largest_step = self._runner.plan.capacity.steps[-1]
        while self.num_unread_tokens(sequence) > largest_step.tokens // largest_step.sequences:
            num_tokens = min(largest_step.tokens, self.num_unread_tokens(sequence) - 1)
            chunk = replace(self._read_tokens(sequence, num_tokens), logit_rows=0)
            self._runner.forward(self._runner.shape_for([chunk]), [chunk])

    def _read_tokens(self, sequence: SequenceState, num_tokens: int) -> SequenceChunk:
        """Returns a chunk of the sequence's next unread tokens, and counts them as computed."""
        progress = self._progress(sequence)
        start = progress.num_computed_tokens
        end = start + num_tokens
        progress.num_computed_tokens = end
        self._computed_pages.update(sequence.pages[start // PAGE_SIZE : end // PAGE_SIZE])
        tokens = sequence.tokens[start:end]
        return self._make_chunk(sequence, tokens, start_position=start, num_draft_tokens=0)

    def _make_chunk(
        self,
        sequence: SequenceState,
        tokens: Sequence[int],
        *,
        start_position: int,
        num_draft_tokens: int,
    ) -> SequenceChunk:
        progress = self._progress(sequence)
        num_rejected = progress.last_num_draft_tokens
        progress.last_num_draft_tokens = num_draft_tokens
        vocab_size = self._runner.plan.model.vocab_size
        return SequenceChunk(
            # The draft model knows neither images' tokens nor any that only the target model has.
            tokens=[token if 0 <= token < vocab_size else 0 for token in tokens],
            start_position=start_position,
            slot=sequence.slot,
            pages=sequence.page_table,
            num_draft_tokens=num_draft_tokens,
            num_rejected=num_rejected,
        )
