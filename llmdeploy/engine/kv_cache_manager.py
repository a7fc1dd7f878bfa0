"""The pool of cache pages, as a tree of the prefixes that they hold. Imports no JAX.

A page is shared once it is full, and copied while it is not. Sliding windows and recurrent layers
forget, so those models resume only where a snapshot has kept what they held.

Clients can see how much of a prompt was cached. So each scope has a tree of its own, and a hit ends
only at a whole page or where an earlier prompt or answer ended: a hit that could end anywhere would
give away an earlier prompt token by token.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmdeploy.plans.plan import Capacity
from llmdeploy.runner.batch import StateCopy
from pallas_kernels.heads import PAGE_SIZE


@dataclass(eq=False)
class Page:
    number: int
    parent: Page | None = None
    tokens: list[int] = field(default_factory=list)  # written so far; these never change
    children: list[Page] = field(default_factory=list)
    snapshots: list[StateCheckpoint] = field(default_factory=list)
    users: int = 0
    ends: set[int] = field(default_factory=set)  # positions in it at which a prompt or answer ended
    scope: bytes = b""  # of a root


@dataclass(frozen=True, eq=False)
class StateCheckpoint:
    slot: int
    position: int
    page: Page  # which holds the token before `position`


@dataclass(frozen=True)
class Match:
    """The start of a prompt that need not be computed."""

    pages: list[Page]
    length: int
    snapshot: StateCheckpoint | None
    seen: int  # tokens in whole pages that an earlier prompt shared, resumable or not


class KVCacheManager:
    def __init__(self, capacity: Capacity, rewind: int | None) -> None:
        """`rewind` is how far before a snapshot a request can resume; None if it needs none."""
        self._rewind = rewind
        self._roots: dict[bytes, Page] = {}  # of the scopes that hold pages
        self._free = list(reversed(range(capacity.pool_pages)))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # children stand before their parents
        self._free_slots = list(
            range(capacity.parallel, capacity.parallel + capacity.state_checkpoints)
        )
        self._snapshots: OrderedDict[StateCheckpoint, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, prompt: Sequence[int], scope: bytes, limit: int) -> Match:
        """The longest hit of at most `limit` tokens."""
        length, seen = 0, 0
        last: Page | None = None
        snapshot: StateCheckpoint | None = None
        for page, start, shared in self._matching(prompt, scope):
            whole_pages = min(shared, limit) // PAGE_SIZE * PAGE_SIZE
            seen = max(seen, whole_pages)
            ends = [end for end in (start, whole_pages, *page.ends) if end <= min(shared, limit)]
            if shared == len(prompt) == limit + 1 and shared in page.ends:
                ends.append(limit)  # the same prompt again: its last token is run for the logits
            for end, source in self._resumable(page, ends):
                if end > length:
                    length, last, snapshot = end, page, source
        chain: list[Page] = []
        while last and last.parent:
            chain.append(last)
            last = last.parent
        return Match(chain[::-1][: -(-length // PAGE_SIZE)], length, snapshot, seen)

    def _matching(self, tokens: Sequence[int], scope: bytes) -> Iterator[tuple[Page, int, int]]:
        """Each page on the prompt's path, where it starts, and how far the prompt agrees."""
        parents = [self._roots[scope]] if scope in self._roots else []
        for start in range(0, len(tokens) + 1, PAGE_SIZE):
            own, full = list(tokens[start : start + PAGE_SIZE]), []
            for page in (child for parent in parents for child in parent.children):
                if page.tokens[:1] == own[:1] or page.snapshots:
                    common = common_length(page.tokens, own)
                    yield page, start, start + common
                    full += [page] * (common == PAGE_SIZE)
            if not (parents := full):
                return

    def _resumable(self, page: Page, ends: list[int]) -> list[tuple[int, StateCheckpoint | None]]:
        if self._rewind is None:
            return [(end, None) for end in ends]
        return [
            (end, snapshot)
            for snapshot in page.snapshots
            for end in ends
            if snapshot.position - self._rewind <= end <= snapshot.position
        ]

    def resume(self, match: Match, slot: int, scope: bytes) -> tuple[list[Page], StateCopy]:
        """The request's first pages, and the copy that must come before its first step."""
        whole, rest = divmod(match.length, PAGE_SIZE)
        chain, copy = match.pages[:whole], StateCopy()
        for page in chain:
            page.users += 1
            self._idle.pop(page, None)
        if match.length and (snapshot := match.snapshot):
            self._snapshots.move_to_end(snapshot)
            copy = StateCopy(slot=snapshot.slot, to_slot=slot, position=snapshot.position)
        if rest:
            source = match.pages[whole]  # which `extend` may evict, but nothing overwrites yet
            self.extend(chain, scope)
            chain[-1].tokens = source.tokens[:rest]
            copy = copy._replace(page=source.number, to_page=chain[-1].number)
        return chain, copy

    def extend(self, chain: list[Page], scope: bytes) -> None:
        if not self._free:
            self._evict(next(iter(self._idle)))
        parent = chain[-1] if chain else self._roots.setdefault(scope, Page(-1, scope=scope))
        chain.append(Page(self._free.pop(), parent, users=1))
        parent.children.append(chain[-1])

    def release(self, chain: Sequence[Page]) -> None:
        for page in reversed(chain):
            page.users -= 1
            if not page.users:
                self._idle[page] = None
                if not page.tokens:
                    self._evict(page)

    def _evict(self, page: Page) -> None:
        assert page.parent and not page.children
        del self._idle[page]
        page.parent.children.remove(page)
        if page.parent.parent is None and not page.parent.children:
            del self._roots[page.parent.scope]
        self._free.append(page.number)
        for snapshot in list(page.snapshots):
            self._forget(snapshot)

    def snapshot(self, chain: Sequence[Page], slot: int, position: int) -> StateCopy:
        if not self._free_slots:
            self._forget(next(iter(self._snapshots)))
        snapshot = StateCheckpoint(
            self._free_slots.pop(), position, chain[(position - 1) // PAGE_SIZE]
        )
        snapshot.page.snapshots.append(snapshot)
        self._snapshots[snapshot] = None
        return StateCopy(slot=slot, to_slot=snapshot.slot, position=position)

    def _forget(self, snapshot: StateCheckpoint) -> None:
        del self._snapshots[snapshot]
        snapshot.page.snapshots.remove(snapshot)
        self._free_slots.append(snapshot.slot)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
