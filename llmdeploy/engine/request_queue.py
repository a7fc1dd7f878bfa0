"""Decides which sequences run and which wait.

A sequence starts once there is a slot, and pages for the tokens that it has so far. It takes more
pages as it generates. When they run out, the sequence that loses least is preempted: it gives back
its slot and pages, and later resumes from whatever the prefix cache has kept of them.

None starves. The oldest running sequence is never preempted, and always fits the pool alone. A
sequence that waits for pages is overtaken only so often, and then stops the queue until it fits.
"""

import time
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import count
from operator import attrgetter

import numpy as np

from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.prefix_cache import PrefixCachePolicy
from llmdeploy.engine.prefix_tree import PrefixHit
from llmdeploy.engine.request import Request
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.plans.capacity import Capacity
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

# Each waiting sequence costs a look-up in the prefix cache, so only so many are looked past.
_MAX_BLOCKED = 8


class RequestQueue:
    def __init__(
        self, capacity: Capacity, kv_cache: KVCacheManager, prefix_cache: PrefixCachePolicy
    ) -> None:
        self._capacity = capacity
        self._kv_cache = kv_cache
        self._prefix_cache = prefix_cache
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.free_slots = list(range(capacity.parallel))
        self.num_preemptions = 0
        self.may_admit = False  # whether anything has changed that a waiting sequence depends on
        # With async scheduling their last token is still being sampled, so they sit out one step.
        self._just_preempted: set[SequenceState] = set()
        self._arrivals = count()
        self._running_by_client: Counter[Hashable] = Counter()
        self._sequences_by_private_scope: Counter[Hashable] = Counter()

    def add(self, sequence: SequenceState) -> None:
        request = sequence.request
        sequence.arrival = next(self._arrivals)
        if not (self._capacity.prefix_cache and request.use_prefix_cache):
            # The answers to one prompt still share its pages, and can resume after a preemption.
            sequence.scope = (request.client, id(request.prompt))
            self._sequences_by_private_scope[sequence.scope] += 1
        self.waiting.append(sequence)
        self.may_admit = True

    def pause_at(self, requests: Collection[Request], position: int) -> None:
        """Lets these requests run up to `position`, and no further."""
        for sequence in (*self.running, *self.waiting):
            if sequence.request in requests:
                sequence.end_position = min(position, sequence.max_computed_tokens)
        self.may_admit = True

    def update(self) -> None:
        """Runs between steps. Afterwards, every running sequence has a page for its next token."""
        self._just_preempted.clear()
        self._remove_ended()
        self._allocate_for_next_tokens()
        if self.may_admit:
            self._admit_waiting()
        self.may_admit = bool(self._just_preempted)

    # Leaving

    def _remove_ended(self) -> None:
        ended = [
            sequence
            for sequence in (*self.running, *self.waiting)
            if sequence.output.finished or sequence.output.cancelled  # `has_ended`, but faster
        ]
        for sequence in ended:
            if sequence.is_running:
                self._release(sequence)
            else:
                self.waiting.remove(sequence)
            self.may_admit = True
            if sequence.has_private_scope:
                self._sequences_by_private_scope[sequence.scope] -= 1
                if not self._sequences_by_private_scope[sequence.scope]:
                    del self._sequences_by_private_scope[sequence.scope]
                    self._kv_cache.drop_scope(sequence.scope)

    def _release(self, sequence: SequenceState) -> None:
        self._prefix_cache.cache_last_position(sequence)
        self._kv_cache.device.release(sequence.pages)
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        sequence.slot = -1
        client = sequence.request.client
        self._running_by_client[client] -= 1
        if not self._running_by_client[client]:
            del self._running_by_client[client]

    # Preemption

    def _allocate_for_next_tokens(self) -> None:
        at_end_of_page = [
            sequence
            for sequence in self.running
            if sequence.num_computed_tokens == len(sequence.pages) * PAGE_SIZE
            and sequence.num_runnable_tokens
        ]
        for sequence in at_end_of_page:
            while sequence.is_running and not self._kv_cache.device.num_available:
                self._preempt_cheapest(self._all_but_oldest())
            if sequence.is_running:
                self._prefix_cache.cache_computed_tokens(sequence)
                self._kv_cache.allocate(sequence, sequence.num_computed_tokens + 1)

    def _all_but_oldest(self) -> list[SequenceState]:
        return sorted(self.running, key=attrgetter("arrival"))[1:]

    def _preempt_cheapest(self, candidates: Sequence[SequenceState]) -> None:
        sequence = min(reversed(candidates), key=_num_tokens_at_stake)  # of equals, the youngest
        self._release(sequence)
        sequence.num_preemptions += 1
        sequence.encoded_image = None
        self.waiting.append(sequence)
        self.num_preemptions += 1
        self._just_preempted.add(sequence)

    def _make_room_for(self, sequence: SequenceState, num_missing_pages: int) -> bool:
        """Preempts a sequence of a client that has more than its share, if that can make room."""
        client, num_running = self._running_by_client.most_common(1)[0]
        num_surplus = (num_running - self._running_by_client[sequence.request.client]) // 2
        if not num_surplus:
            return False
        candidates = [other for other in self._all_but_oldest() if other.request.client == client]
        cheapest = sorted(candidates, key=_num_tokens_at_stake)[:num_surplus]
        if sum(map(_num_own_pages, cheapest)) < num_missing_pages:
            return False
        self._preempt_cheapest(cheapest)
        return True

    # Admission

    def _admit_waiting(self) -> None:
        """Clients with fewer running sequences go first, and among those the oldest."""
        blocked: list[SequenceState] = []
        candidates = [
            sequence
            for sequence in self.waiting
            if sequence not in self._just_preempted
            and not (sequence.awaited and sequence.awaited.is_pending)
        ]
        while candidates and len(blocked) < _MAX_BLOCKED:
            sequence = min(candidates, key=self._place_in_queue)
            candidates.remove(sequence)
            if not self.free_slots and not self._make_room_for(sequence, num_missing_pages=0):
                return
            hit = self._prefix_cache.find_hit(sequence)
            sequence.awaited = self._prefix_cache.await_prefix(sequence, hit, self.running)
            if sequence.awaited:
                continue
            while (num_missing := self._num_missing_pages(sequence, hit)) > 0:
                if not self._make_room_for(sequence, num_missing):
                    break
                hit = self._prefix_cache.find_hit(sequence)  # a new checkpoint may have evicted it
            if num_missing <= 0:
                hit = self._prefix_cache.improve_from_host(sequence, hit)
            if self._num_missing_pages(sequence, hit) > 0:
                blocked.append(sequence)
            else:
                self._admit(sequence, hit)
                for overtaken in blocked:
                    overtaken.num_overtaking_pages += _num_own_pages(sequence)
            if any(map(_has_waited_enough, blocked)):
                return
            if blocked:
                candidates = list(filter(self._may_overtake, candidates))

    def _place_in_queue(self, sequence: SequenceState) -> tuple[int, int]:
        return self._running_by_client[sequence.request.client], sequence.arrival

    def _may_overtake(self, sequence: SequenceState) -> bool:
        return not sequence.num_preemptions and not self._running_by_client[sequence.request.client]

    def _num_missing_pages(self, sequence: SequenceState, hit: PrefixHit) -> int:
        num_shared = sum(page.ref_count > 0 for page in hit.full_pages)
        num_needed = ceil_div(len(sequence.tokens), PAGE_SIZE) - num_shared
        # Without a page to spare for each sequence that grows, it would be preempted at once.
        num_growing = sum(
            len(other.pages) * PAGE_SIZE < other.max_computed_tokens for other in self.running
        )
        return num_needed + num_growing - self._kv_cache.device.num_available

    def _admit(self, sequence: SequenceState, hit: PrefixHit) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._running_by_client[sequence.request.client] += 1
        sequence.slot = self.free_slots.pop()
        sequence.num_overtaking_pages = 0
        sequence.page_table = np.zeros(self._capacity.pages_per_sequence, np.int32)
        self._kv_cache.acquire_prefix(sequence, hit)
        self._kv_cache.allocate(sequence, len(sequence.tokens))

        sequence.num_prefill_tokens = len(sequence.tokens)
        sequence.num_computed_tokens = sequence.num_resumed_tokens = hit.num_tokens
        sequence.planned_checkpoints = self._prefix_cache.plan_checkpoints(sequence, hit)
        sequence.last_num_accepted = hit.checkpoint.num_accepted if hit.checkpoint else 0
        sequence.last_num_rejected = hit.checkpoint.num_rejected if hit.checkpoint else 0

        output = sequence.output
        output.slot = sequence.slot
        output.prompt_logits.clear()  # such a request starts over after a preemption
        if not sequence.num_preemptions:
            output.start_time = time.perf_counter()
            output.num_cached_tokens = hit.num_tokens


def _num_own_pages(sequence: SequenceState) -> int:
    return sum(page.ref_count == 1 for page in sequence.pages)


def _num_tokens_at_stake(sequence: SequenceState) -> int:
    """The computed tokens that no other running sequence holds."""
    num_shared_pages = len(sequence.pages) - _num_own_pages(sequence)
    return sequence.num_computed_tokens - num_shared_pages * PAGE_SIZE


def _has_waited_enough(sequence: SequenceState) -> bool:
    """Whether those that overtook it have taken as many pages as it needs itself."""
    return sequence.num_overtaking_pages * PAGE_SIZE >= len(sequence.tokens)
