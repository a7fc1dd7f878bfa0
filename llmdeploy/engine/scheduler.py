"""Decides which tokens go into each step. Holds no tensors, and imports no JAX."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llmdeploy.engine.kv_cache_manager import KVCacheManager, Match, StateCopy, common_length
from llmdeploy.engine.request import Request
from llmdeploy.plans.plan import Capacity
from llmdeploy.runner.batch import SequenceChunk
from pallas_kernels.heads import PAGE_SIZE

# The next turn of a chat often differs from this prompt in its last few tokens.
_UNSETTLED_TOKENS = 8
_WORTH_A_SNAPSHOT = 16  # tokens that it would save


@dataclass(frozen=True)
class Entry:
    request: Request
    run: SequenceChunk

    @property
    def draft(self) -> Sequence[int]:
        return self.run.tokens[self.run.num_tokens - self.run.num_draft_tokens :]


class Scheduler:
    """First come, first served. A request starts once all the pages that it may need are there."""

    def __init__(self, capacity: Capacity, rewind: int | None) -> None:
        self._capacity, self._rewind = capacity, rewind
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.free_slots = list(range(capacity.parallel))
        self.pages = KVCacheManager(capacity, rewind)
        self.copies: list[StateCopy] = []  # to be made, in order, before the next step

    def admit(self) -> None:
        for request in [request for request in self.running if request.ended]:
            self._record(request)
            self.running.remove(request)
            self.free_slots.append(request.slot)
            self.pages.release(request.pages)
            request.grammar = None  # it can be large, and its caller may keep the request
        self.waiting = [request for request in self.waiting if not request.ended]
        for request in list(self.waiting):
            if not self.free_slots:
                return
            match = self._match(request)
            if self._better_soon(request, match):
                continue
            promised = sum(_pages_for(other) - len(other.pages) for other in self.running)
            in_use = sum(page.users > 0 for page in match.pages[: match.length // PAGE_SIZE])
            if _pages_for(request) - in_use > self.pages.available - promised:
                return
            self._start(request, match)

    def _match(self, request: Request) -> Match:
        prompt, limit = request.prompt if self._reuses(request) else [], len(request.prompt) - 1
        while True:
            match = self.pages.match(prompt, request.cache_scope, limit)
            limit = self._outside_images(request, match.length)
            if limit == match.length:
                return match

    def _outside_images(self, request: Request, position: int) -> int:
        """Tokens that see each other cannot be parted, so this goes back to the first of them."""
        starts = (p.start for p in request.images if p.start < position < p.end)
        return next(starts, position) if self._capacity.image_span else position

    def _reuses(self, request: Request) -> bool:
        return self._capacity.prefix_cache and request.reuse

    def _better_soon(self, request: Request, match: Match) -> bool:
        """Whether a running request is about to compute a page more of the same prompt."""
        ahead = match.seen + PAGE_SIZE
        return (
            self._reuses(request)
            and ahead < len(request.prompt)
            and any(
                self._reuses(other)
                and other.cache_scope == request.cache_scope
                and other.runnable
                and other.scheduled < ahead
                and common_length(other.prompt[:ahead], request.prompt[:ahead]) == ahead
                for other in self.running
            )
        )

    def _start(self, request: Request, match: Match) -> None:
        self.waiting.remove(request)
        self.running.append(request)
        request.slot, request.started = self.free_slots.pop(), time.perf_counter()
        request.pages, copy = self.pages.resume(match, request.slot, request.cache_scope)
        request.scheduled = request.cached = match.length
        self.copies += [copy] * (copy != StateCopy())
        if self._rewind is not None and self._reuses(request):
            request.snapshots = self._snapshot_positions(request, match)

    def _snapshot_positions(self, request: Request, match: Match) -> list[int]:
        end = len(request.prompt)
        if self._rewind == 0:  # it resumes exactly there, so a hit must be allowed to end there
            settled = self._page_boundary(request, end - _UNSETTLED_TOKENS)
            end = settled or self._page_boundary(request, end - 1)
        # Where this prompt leaves an earlier one, others probably will too.
        fork = self._page_boundary(request, match.seen)
        positions = [fork] if match.length + PAGE_SIZE <= fork < end else []
        if end >= match.length + _WORTH_A_SNAPSHOT:
            positions.append(end)
        return positions

    def _page_boundary(self, request: Request, position: int) -> int:
        """The last one up to `position` that parts no image."""
        position = max(position, 0) // PAGE_SIZE * PAGE_SIZE
        while (outside := self._outside_images(request, position)) < position:
            position = outside // PAGE_SIZE * PAGE_SIZE
        return position

    def next_step(self, drafts: Mapping[Request, Sequence[int]]) -> list[Entry]:
        """A token and its draft for each request that is decoding, then as much prompt as fits."""
        entries, budget, rows = [], self._capacity.steps[-1].tokens, 0
        unfinished = (
            r for r in self.running if r.runnable and r.logits is None and not r.awaits_picture
        )
        for request in sorted(unfinished, key=lambda r: not r.decoding):
            picture = request.picture if self._capacity.image_span else None
            if budget >= (picture.end - picture.start if picture else 1):
                entries.append(entry := self.advance(request, budget, drafts.get(request, ())))
                request.row = rows
                budget, rows = budget - entry.run.num_tokens, rows + entry.run.logit_rows
        return entries

    def advance(self, request: Request, most: int, draft: Sequence[int] = ()) -> Entry:
        start = request.scheduled
        picture, edges = (
            request.picture,
            (n for p in request.images for n in (p.start, p.end) if n > start),
        )
        end = min([start + min(most, request.runnable), *request.snapshots, *edges])
        tokens = request.tokens[start:end] or [-1 - request.row]
        request.scheduled += len(tokens)
        self.reserve(request, len(draft) - 1)
        rows = (1 + len(draft)) * request.decoding
        pages = [page.number for page in request.pages]
        settled = request.last_accepted, request.last_rejected
        request.last_accepted, request.last_rejected = 0, len(draft)
        run = SequenceChunk(
            tokens=[*tokens, *draft],
            start_position=start,
            slot=request.slot,
            pages=pages,
            logit_rows=rows,
            num_draft_tokens=len(draft),
            num_accepted=settled[0],
            num_rejected=settled[1],
            rope_offset=request.shift(start),
        )
        if picture and request.embeddings is not None:
            within, rest = start - picture.start, request.embeddings[start - picture.start :]
            run = replace(
                run,
                image_embeddings=rest[: len(tokens)],
                image_columns=picture.columns,
                image_offset=within,
            )
            request.embeddings = request.embeddings if end < picture.end else None
        return Entry(request, run)

    def reserve(self, request: Request, guesses: int) -> None:
        """Gives it pages for its next token and so many more."""
        while len(request.pages) * PAGE_SIZE <= request.scheduled + guesses:
            self.pages.extend(request.pages, request.cache_scope)

    def launched(self, entries: Sequence[Entry]) -> None:
        """What a step will have written can be shared with any later one."""
        for request in (entry.request for entry in entries):
            self._record(request)
            if request.snapshots[:1] == [request.scheduled]:
                position = request.snapshots.pop(0)
                self.copies.append(self.pages.snapshot(request.pages, request.slot, position))

    def _record(self, request: Request) -> None:
        end = min(request.scheduled, len(request.tokens)) * self._reuses(request)
        for i in reversed(range(-(-end // PAGE_SIZE))):
            if len(request.pages[i].tokens) == PAGE_SIZE:
                break
            request.pages[i].tokens = request.tokens[i * PAGE_SIZE : min(end, (i + 1) * PAGE_SIZE)]
        if end >= (length := len(request.prompt)):
            request.pages[(length - 1) // PAGE_SIZE].ends.add(length)
            if request.ended:
                request.pages[(end - 1) // PAGE_SIZE].ends.add(end)


def _pages_for(request: Request) -> int:
    return -(-request.positions // PAGE_SIZE)
