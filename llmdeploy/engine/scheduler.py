"""Decides which tokens of the running sequences go into each step.

A step holds every decoding sequence, and then chunks of prompts until its budget is used. The
shortest prompts go first, but the oldest always gets a share, so a long one is never starved.
`request_queue.py` decides which sequences run.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.prefix_cache import PrefixCachePolicy
from llmdeploy.engine.request_queue import RequestQueue
from llmdeploy.engine.sequence import EncodedImage, SequenceState
from llmdeploy.engine.step_budget import StepBudget
from llmdeploy.plans.capacity import Capacity
from llmdeploy.runner.batch import SequenceChunk
from pallas_kernels.heads import PAGE_SIZE

_SHARE_OF_OLDEST_PROMPT = 0.25

type ScheduledChunk = tuple[SequenceState, SequenceChunk]
type Batch = Sequence[ScheduledChunk]  # one step


class SchedulerStats(NamedTuple):
    num_running: int
    num_waiting: int
    num_pages_in_use: int
    num_host_pages_in_use: int
    num_preemptions: int


class Scheduler:
    def __init__(self, capacity: Capacity, kv_cache: KVCacheManager, budget: StepBudget) -> None:
        self._capacity = capacity
        self._budget = budget
        self._prefix_cache = PrefixCachePolicy(kv_cache, capacity)
        self.kv_cache = kv_cache
        self.queue = RequestQueue(capacity, kv_cache, self._prefix_cache)
        # The parts of the batch that was scheduled last.
        self._decoding: list[SequenceState] = []
        self._prefills: list[ScheduledChunk] = []

    @property
    def running(self) -> list[SequenceState]:
        return self.queue.running

    def stats(self) -> SchedulerStats:
        """Any thread may call this."""
        host = self.kv_cache.host
        return SchedulerStats(
            num_running=len(self.queue.running),
            num_waiting=len(self.queue.waiting),
            num_pages_in_use=self.kv_cache.device.num_held,
            num_host_pages_in_use=host.num_pages - host.num_free,
            num_preemptions=self.queue.num_preemptions,
        )

    # Before a step: the batch is chosen.

    def schedule(self, drafts: Mapping[SequenceState, Sequence[int]]) -> Batch:
        """Returns the next step's batch, in which each sequence is followed by its draft tokens."""
        self._decoding = []
        prompts = []
        for sequence in self.running:
            if sequence.num_computed_tokens >= sequence.end_position:
                continue
            if sequence.num_computed_tokens >= sequence.num_prefill_tokens:
                self._decoding.append(sequence)
            # Requests for a prompt's logits get steps of their own.
            elif not sequence.awaits_image and not sequence.request.return_prompt_logits:
                prompts.append(sequence)

        batch = []
        num_rows = 0
        for sequence in self._decoding:
            chunk = _next_decode_chunk(sequence)
            if drafts and (draft_tokens := drafts.get(sequence)):
                chunk = _with_draft(chunk, draft_tokens)
                # They count as rejected until `accept_draft_token` says otherwise.
                sequence.last_num_rejected = len(draft_tokens)
            batch.append((sequence, chunk))
            sequence.logit_row = num_rows
            num_rows += chunk.logit_rows

        self._prefills = []
        for sequence, num_tokens in self._share_budget(prompts, num_decode_tokens=num_rows).items():
            chunk = self.schedule_prefill(sequence, num_tokens)
            self._prefills.append((sequence, chunk))
            sequence.logit_row = num_rows
            num_rows += chunk.logit_rows
        return batch + self._prefills

    def _share_budget(
        self, prompts: Sequence[SequenceState], num_decode_tokens: int
    ) -> dict[SequenceState, int]:
        """Returns the tokens of each prompt that gets any."""
        if not prompts:
            return {}
        tokens_by_client: Counter[Hashable] = Counter()
        for sequence in prompts:
            remaining = sequence.num_prefill_tokens - sequence.num_computed_tokens
            tokens_by_client[sequence.request.client] += remaining
        shortest_first = sorted(prompts, key=lambda other: tokens_by_client[other.request.client])
        oldest = min(prompts, key=attrgetter("arrival"))
        is_alone = len(prompts) == 1 and not self._decoding
        claims = [(sequence, 1.0) for sequence in shortest_first]
        if shortest_first[0] is not oldest:
            claims.insert(0, (oldest, _SHARE_OF_OLDEST_PROMPT))

        granted: dict[SequenceState, int] = {}
        share_left = 1.0  # of the step's time, of which a token deep in a prompt takes more
        room = self._capacity.steps[-1].tokens - num_decode_tokens
        for sequence, max_share in claims:
            if share_left <= 0 or not room:
                break
            whole_step = self._budget.prefill_tokens(sequence, self._decoding, is_alone)
            so_far = granted.get(sequence, 0)
            extra = min(room, max(1, round(min(share_left, max_share) * whole_step)))
            extra = self._chunk_length(sequence, so_far + extra) - so_far
            if 0 < extra <= room:
                granted[sequence] = so_far + extra
                room -= extra
                share_left -= extra / whole_step
        return granted

    def _chunk_length(self, sequence: SequenceState, max_tokens: int) -> int:
        """A chunk stops where a checkpoint is due, and at either edge of an image."""
        start = sequence.num_computed_tokens
        image = sequence.current_image
        if image and self._capacity.bidirectional_image_tokens:
            return image.end - start  # its tokens attend to each other, so they share a step
        ends = [start + max_tokens, sequence.num_prefill_tokens, sequence.end_position]
        ends += sequence.planned_checkpoints
        for image in sequence.request.images:
            ends += [edge for edge in (image.start, image.end) if edge > start]
        return min(ends) - start

    def schedule_prefill(self, sequence: SequenceState, max_tokens: int) -> SequenceChunk:
        """Takes up to `max_tokens` of the sequence's next tokens, and counts them as computed."""
        start = sequence.num_computed_tokens
        end = start + self._chunk_length(sequence, max_tokens)
        is_image = sequence.current_image is not None
        sequence.num_computed_tokens = end
        chunk = SequenceChunk(
            tokens=sequence.tokens[start:end],
            start_position=start,
            slot=sequence.slot,
            pages=sequence.page_table,
            logit_rows=1 if sequence.is_decoding else 0,
            num_accepted=sequence.last_num_accepted,
            num_rejected=sequence.last_num_rejected,
            rope_offset=sequence.rope_offset(start),
        )
        sequence.last_num_accepted = 0
        sequence.last_num_rejected = 0
        sequence.decode_chunk.slot = sequence.slot  # these stay the same until its next prefill
        sequence.decode_chunk.pages = sequence.page_table
        if is_image and sequence.encoded_image:
            return _with_image(chunk, sequence.encoded_image)
        return chunk

    def allocate_draft_pages(self, sequence: SequenceState, num_draft_tokens: int) -> int:
        """Returns how many of the draft tokens have room. A draft never causes a preemption."""
        draft_start = sequence.num_computed_tokens + 1
        max_pages = len(sequence.pages) + self.kv_cache.device.num_available
        draft_end = min(draft_start + num_draft_tokens, max_pages * PAGE_SIZE)
        self._prefix_cache.cache_computed_tokens(sequence)
        self.kv_cache.allocate(sequence, draft_end)
        return draft_end - draft_start

    # After a step has been launched: its results are accounted for.

    def cache_launched(self) -> None:
        """Steps run in order, so any later step can share what this one is going to write."""
        for sequence, _ in self._prefills:
            self._prefix_cache.cache_prefill(sequence)
            self.queue.may_admit = True  # a waiting sequence may start from it

    def record_step_time(self, seconds: float) -> None:
        if self._prefills:
            prefills = [(chunk.num_tokens, chunk.start_position) for _, chunk in self._prefills]
            self._budget.observe(prefills, self._decoding, seconds)

    def accept_draft_token(self, sequence: SequenceState) -> None:
        sequence.num_computed_tokens += 1
        sequence.last_num_accepted += 1
        sequence.last_num_rejected -= 1

    def exclude_from_prefix_cache(self, sequence: SequenceState) -> None:
        """Makes sure that no later prompt resumes from any of the sequence's pages."""
        sequence.cacheable = False
        self.kv_cache.invalidate(sequence)


def _next_decode_chunk(sequence: SequenceState) -> SequenceChunk:
    """Takes the sequence's next token, and counts it as computed.

    Its one decode chunk is updated in place, since new ones would take half the scheduler's time.
    """
    chunk = sequence.decode_chunk
    position = sequence.num_computed_tokens
    if position < len(sequence.tokens):
        chunk.tokens = [sequence.tokens[position]]
    else:  # the previous step is still sampling the token, so this names its row instead
        chunk.tokens = [-1 - sequence.logit_row]
    chunk.start_position = position
    chunk.num_accepted = sequence.last_num_accepted
    chunk.num_rejected = sequence.last_num_rejected
    sequence.num_computed_tokens = position + 1
    sequence.last_num_accepted = 0
    sequence.last_num_rejected = 0
    return chunk


def _with_draft(chunk: SequenceChunk, draft_tokens: Sequence[int]) -> SequenceChunk:
    return replace(
        chunk,
        tokens=[*chunk.tokens, *draft_tokens],
        logit_rows=1 + len(draft_tokens),
        num_draft_tokens=len(draft_tokens),
    )


def _with_image(chunk: SequenceChunk, encoded: EncodedImage) -> SequenceChunk:
    offset = chunk.start_position - encoded.image.start
    return replace(
        chunk,
        image_embeddings=encoded.embeddings[offset : offset + chunk.num_tokens],
        image_columns=encoded.image.columns,
        image_offset=offset,
    )
