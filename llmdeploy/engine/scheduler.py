"""Decides which sequences run, and which of their tokens go into each step.

Sequences are admitted first come, first served, and only once all the pages that they may ever need
are available, so none is preempted. A step holds the decoding sequences first, and then as much
chunked prefill as fits its token budget.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llmdeploy.engine.kv_cache_manager import KVCacheManager, PrefixHit
from llmdeploy.engine.prefix_cache import PrefixCachePolicy
from llmdeploy.engine.request import Request
from llmdeploy.engine.sequence import EncodedImage, SequenceState
from llmdeploy.plans.capacity import Capacity
from llmdeploy.runner.batch import SequenceChunk, StateCopy
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step. A list of these is a batch."""

    sequence: SequenceState
    chunk: SequenceChunk

    @property
    def draft_tokens(self) -> Sequence[int]:
        return self.chunk.tokens[self.chunk.num_tokens - self.chunk.num_draft_tokens :]


class SchedulerStats(NamedTuple):
    num_running: int
    num_waiting: int
    num_pages_in_use: int


class Scheduler:
    def __init__(self, capacity: Capacity, rollback_limit: int | None) -> None:
        self._capacity = capacity
        self._kv_cache = KVCacheManager(capacity, rollback_limit)
        self._prefix_cache = PrefixCachePolicy(self._kv_cache, capacity, rollback_limit)
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.free_slots = list(range(capacity.parallel))
        self.pending_copies: list[StateCopy] = []  # to be made in order, before the next step

    def stats(self) -> SchedulerStats:
        """Any thread may call this."""
        return SchedulerStats(
            num_running=len(self.running),
            num_waiting=len(self.waiting),
            num_pages_in_use=self._capacity.pool_pages - self._kv_cache.num_available_pages,
        )

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def pause_at(self, requests: Collection[Request], position: int) -> None:
        """Lets these requests run up to `position`, and no further."""
        for sequence in (*self.running, *self.waiting):
            if sequence.request in requests:
                sequence.pause_at = position

    # Between steps: sequences leave and enter.

    def release_ended(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.has_ended]:
            self._release(sequence)
        self.waiting = [sequence for sequence in self.waiting if not sequence.has_ended]

    def admit_waiting(self) -> None:
        for sequence in list(self.waiting):
            if not self.free_slots:
                return
            hit = self._prefix_cache.find_hit(sequence)
            if self._prefix_cache.expects_longer_hit(sequence, hit, self.running):
                continue
            if not self._has_pages_for(sequence, hit):
                return
            self._admit(sequence, hit)

    def _has_pages_for(self, sequence: SequenceState, hit: PrefixHit) -> bool:
        num_reserved = sum(_max_pages(other) - len(other.pages) for other in self.running)
        full_pages = hit.pages[: hit.num_tokens // PAGE_SIZE]
        num_shared = sum(page.ref_count > 0 for page in full_pages)
        num_needed = _max_pages(sequence) - num_shared
        return num_needed <= self._kv_cache.num_available_pages - num_reserved

    def _admit(self, sequence: SequenceState, hit: PrefixHit) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.slot = self.free_slots.pop()
        sequence.pages, copy = self._kv_cache.acquire_prefix(
            hit, sequence.slot, sequence.request.cache_scope
        )
        if copy is not None:
            self.pending_copies.append(copy)
        sequence.num_computed_tokens = hit.num_tokens
        sequence.checkpoint_positions = self._prefix_cache.checkpoint_positions(sequence, hit)

        sequence.output.slot = sequence.slot
        sequence.output.start_time = time.perf_counter()
        sequence.output.num_cached_tokens = hit.num_tokens

    def _release(self, sequence: SequenceState) -> None:
        self._prefix_cache.cache_computed_tokens(sequence)
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self._kv_cache.release(sequence.pages)

    # Before a step: the batch is chosen.

    def schedule(self, drafts: Mapping[SequenceState, Sequence[int]]) -> list[ScheduledChunk]:
        """Returns the next step's batch, in which each sequence is followed by its draft tokens."""
        ready = [
            sequence
            for sequence in self.running
            if sequence.num_runnable_tokens
            and not sequence.awaits_image
            and not sequence.request.return_prompt_logits  # these get steps of their own
        ]
        ready.sort(key=lambda sequence: not sequence.is_decoding)

        batch = []
        token_budget = self._capacity.steps[-1].tokens
        num_logit_rows = 0
        for sequence in ready:
            if token_budget < self._min_chunk_tokens(sequence):
                continue
            chunk = self.schedule_chunk(sequence, token_budget, drafts.get(sequence, ()))
            batch.append(ScheduledChunk(sequence, chunk))
            sequence.logit_row = num_logit_rows
            token_budget -= chunk.num_tokens
            num_logit_rows += chunk.logit_rows
        return batch

    def _min_chunk_tokens(self, sequence: SequenceState) -> int:
        """Where an image's tokens attend to each other, they must all be in one step."""
        if self._capacity.bidirectional_image_tokens and (image := sequence.current_image):
            return image.end - image.start
        return 1

    def schedule_chunk(
        self, sequence: SequenceState, max_tokens: int, draft_tokens: Sequence[int] = ()
    ) -> SequenceChunk:
        """Takes up to `max_tokens` of the sequence's next tokens, and counts them as computed."""
        start = sequence.num_computed_tokens
        is_image = sequence.current_image is not None
        tokens = sequence.tokens[start : _chunk_end(sequence, max_tokens)]
        if not tokens:
            # The previous step is still sampling the token, so this names its row instead.
            tokens = [-1 - sequence.logit_row]
        sequence.num_computed_tokens += len(tokens)
        self._allocate_pages(sequence, sequence.num_computed_tokens + len(draft_tokens))

        chunk = SequenceChunk(
            tokens=[*tokens, *draft_tokens],
            start_position=start,
            slot=sequence.slot,
            pages=sequence.page_table,
            logit_rows=1 + len(draft_tokens) if sequence.is_decoding else 0,
            num_draft_tokens=len(draft_tokens),
            num_accepted=sequence.last_num_accepted,
            num_rejected=sequence.last_num_rejected,
            rope_offset=sequence.rope_offset(start),
        )
        # Draft tokens count as rejected until `accept_draft_token` says otherwise.
        sequence.last_num_accepted = 0
        sequence.last_num_rejected = len(draft_tokens)
        if is_image and sequence.encoded_image:
            return _with_image(chunk, sequence.encoded_image)
        return chunk

    def allocate_draft_pages(self, sequence: SequenceState, num_draft_tokens: int) -> None:
        """Gives the sequence pages for its next token and a draft, for a drafter to write to."""
        self._allocate_pages(sequence, sequence.num_computed_tokens + 1 + num_draft_tokens)

    def _allocate_pages(self, sequence: SequenceState, num_tokens: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < num_tokens:
            self._kv_cache.append_page(sequence.pages, sequence.request.cache_scope)

    # After a step has been launched: its results are accounted for.

    def cache_launched(self, batch: Sequence[ScheduledChunk]) -> None:
        """Steps run in order, so any later step can share what this one is going to write."""
        for sequence, _ in batch:
            self._prefix_cache.cache_computed_tokens(sequence)
            positions = sequence.checkpoint_positions
            if positions and positions[0] == sequence.num_computed_tokens:
                position = positions.pop(0)
                copy = self._kv_cache.save_checkpoint(sequence.pages, sequence.slot, position)
                self.pending_copies.append(copy)

    def accept_draft_token(self, sequence: SequenceState) -> None:
        sequence.num_computed_tokens += 1
        sequence.last_num_accepted += 1
        sequence.last_num_rejected -= 1

    def exclude_from_prefix_cache(self, sequence: SequenceState) -> None:
        """Makes sure that no later prompt resumes from any of the sequence's pages."""
        sequence.cacheable = False
        self._prefix_cache.invalidate_pages(sequence)


def _max_pages(sequence: SequenceState) -> int:
    return ceil_div(sequence.max_computed_tokens, PAGE_SIZE)


def _chunk_end(sequence: SequenceState, max_tokens: int) -> int:
    """A chunk stops where a checkpoint is due, and at either edge of an image."""
    start = sequence.num_computed_tokens
    ends = [start + min(max_tokens, sequence.num_runnable_tokens), *sequence.checkpoint_positions]
    for image in sequence.request.images:
        ends += [edge for edge in (image.start, image.end) if edge > start]
    return min(ends)


def _with_image(chunk: SequenceChunk, encoded: EncodedImage) -> SequenceChunk:
    offset = chunk.start_position - encoded.image.start
    return replace(
        chunk,
        image_embeddings=encoded.embeddings[offset : offset + chunk.num_tokens],
        image_columns=encoded.image.columns,
        image_offset=offset,
    )
