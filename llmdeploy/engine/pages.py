"""The pool of cache pages, as a tree of the prefixes that they hold. Imports no JAX.

A page is shared once it is full, and copied while it is not. Sliding windows and recurrent layers
forget, so those models resume only where a snapshot has kept what they held.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llmdeploy.planner.plan import Capacity
from pallas_kernels.heads import PAGE


class Copy(NamedTuple):
    """A page of the pool to another, and a slot's state at `position` to another slot."""

    page: int = 0
    to_page: int = 0
    slot: int = 0
    to_slot: int = 0
    position: int = 0


@dataclass(eq=False)
class Page:
    number: int
    parent: Page | None = None
    tokens: list[int] = field(default_factory=list)  # written so far; these never change
    children: list[Page] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    users: int = 0


@dataclass(frozen=True, eq=False)
class Snapshot:
    slot: int
    position: int
    page: Page  # which holds the token before `position`


@dataclass(frozen=True)
class Match:
    """The start of a prompt that need not be computed."""

    pages: list[Page]
    length: int
    snapshot: Snapshot | None
    seen: int  # tokens that an earlier prompt shared, whether or not they can be resumed from


class Pages:
    def __init__(self, capacity: Capacity, rewind: int | None) -> None:
        """`rewind` is how far before a snapshot a request can resume; None if it needs none."""
        self._rewind, self._root = rewind, Page(-1)
        self._free = list(reversed(range(capacity.pool_pages)))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # children stand before their parents
        self._free_slots = list(range(capacity.parallel, capacity.parallel + capacity.snapshots))
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, tokens: Sequence[int]) -> Match:
        best, seen = (0, self._root, None), 0
        for page, shared in self._matching(tokens):
            seen = max(seen, shared)
            ways = [(shared, page, None)] if self._rewind is None else self._resumable(page, shared)
            best = max([best, *ways], key=lambda way: way[0])
        length, page, snapshot = best
        chain: list[Page] = []
        while page.parent:
            chain.append(page)
            page = page.parent
        return Match(chain[::-1][: -(-length // PAGE)], length, snapshot, seen)

    def _matching(self, tokens: Sequence[int]) -> Iterator[tuple[Page, int]]:
        """Each page on the prompt's path, and how far the prompt agrees."""
        parents = [self._root]
        for start in range(0, len(tokens) + 1, PAGE):
            own, full = list(tokens[start : start + PAGE]), []
            for page in (child for parent in parents for child in parent.children):
                if page.tokens[:1] == own[:1] or page.snapshots:
                    common = common_length(page.tokens, own)
                    yield page, start + common
                    full += [page] * (common == PAGE)
            if not (parents := full):
                return

    def _resumable(self, page: Page, shared: int) -> list[tuple[int, Page, Snapshot | None]]:
        reachable = (s for s in page.snapshots if s.position - (self._rewind or 0) <= shared)
        return [(min(shared, s.position), page, s) for s in reachable]

    def resume(self, match: Match, slot: int) -> tuple[list[Page], Copy]:
        """The request's first pages, and the copy that must come before its first step."""
        whole, rest = divmod(match.length, PAGE)
        chain, copy = match.pages[:whole], Copy()
        for page in chain:
            page.users += 1
            self._idle.pop(page, None)
        if match.length and (snapshot := match.snapshot):
            self._snapshots.move_to_end(snapshot)
            copy = Copy(slot=snapshot.slot, to_slot=slot, position=snapshot.position)
        if rest:
            source = match.pages[whole]  # which `extend` may evict, but nothing overwrites yet
            self.extend(chain)
            chain[-1].tokens = source.tokens[:rest]
            copy = copy._replace(page=source.number, to_page=chain[-1].number)
        return chain, copy

    def extend(self, chain: list[Page]) -> None:
        if not self._free:
            self._evict(next(iter(self._idle)))
        parent = chain[-1] if chain else self._root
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
        self._free.append(page.number)
        for snapshot in list(page.snapshots):
            self._forget(snapshot)

    def snapshot(self, chain: Sequence[Page], slot: int, position: int) -> Copy:
        if not self._free_slots:
            self._forget(next(iter(self._snapshots)))
        snapshot = Snapshot(self._free_slots.pop(), position, chain[(position - 1) // PAGE])
        snapshot.page.snapshots.append(snapshot)
        self._snapshots[snapshot] = None
        return Copy(slot=slot, to_slot=snapshot.slot, position=position)

    def _forget(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot]
        snapshot.page.snapshots.remove(snapshot)
        self._free_slots.append(snapshot.slot)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
