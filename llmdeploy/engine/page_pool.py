"""Allocates the pages of one tier of the KV cache, and evicts what is cached when they run out.

Pages that no sequence holds are evicted least recently used first. With state checkpoints, a cached
page is useful only on the way to a checkpoint. The others then go first, and after them the
checkpoints, by GreedyDual-Size: the fewer tokens one saves for its memory, the sooner.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter

from llmdeploy.engine.prefix_tree import Page, PrefixTree, StateCheckpoint
from pallas_kernels.heads import PAGE_SIZE

# It is told of a page, or of a checkpoint and its page, that is about to be evicted.
EvictionListener = Callable[[Page, StateCheckpoint | None], None]


class PagePool:
    def __init__(
        self,
        num_pages: int,
        *,
        rollback_limit: int | None,
        checkpoint_pages: int,
        before_eviction: EvictionListener | None = None,
    ) -> None:
        """`checkpoint_pages` is the size of one state checkpoint."""
        self.tree = PrefixTree(rollback_limit)
        self.num_pages = num_pages
        self.num_held = 0  # pages that cannot be evicted
        self.checkpoint_pages = checkpoint_pages
        self._before_eviction = before_eviction
        self._free_numbers = list(reversed(range(num_pages)))
        # Cached pages that no sequence or checkpoint needs, least recently used first. A child
        # always comes before its parent, so the first one is a leaf.
        self._evictable: OrderedDict[Page, None] = OrderedDict()
        self._evictable_checkpoints: dict[StateCheckpoint, None] = {}
        # The priority of the last checkpoint to go. New ones start from it, so unused ones age.
        self._base_priority = 0.0

    @property
    def num_available(self) -> int:
        return self.num_pages - self.num_held

    @property
    def num_free(self) -> int:
        """The pages that hold nothing."""
        return len(self._free_numbers)

    # Pages

    def append_page(self, pages: list[Page], scope: Hashable) -> Page:
        """Adds an empty page to pages that the caller holds. One must be available."""
        page = self.tree.add_page(self._allocate(), pages[-1] if pages else None, scope)
        self.hold([page])
        pages.append(page)
        return page

    def hold(self, pages: Sequence[Page]) -> None:
        for page in pages:
            if not page.ref_count:
                self.num_held += 1
                self._evictable.pop(page, None)
            page.ref_count += 1

    def release(self, pages: Sequence[Page]) -> None:
        """Pages with tokens stay cached until they are evicted."""
        for page in reversed(pages):
            page.ref_count -= 1
            if not page.ref_count:
                self.num_held -= 1
                self._cache_if_unused(page)

    def drop_scope(self, scope: Hashable) -> None:
        """Frees all pages of a scope. No sequence may hold any."""
        for page in self.tree.pages_of(scope):
            for checkpoint in list(page.checkpoints):
                self._drop_checkpoint(checkpoint)
            self._free(page)

    def _cache_if_unused(self, page: Page) -> None:
        if not page.ref_count and not page.num_dependents:
            self._evictable[page] = None
            if not page.tokens:
                self._free(page)

    def _allocate(self) -> int:
        while not self._free_numbers:
            self._evict()
        return self._free_numbers.pop()

    def _evict(self) -> None:
        checkpoint = None
        if self._evictable:
            page = next(iter(self._evictable))
        else:
            checkpoint = min(self._evictable_checkpoints, key=attrgetter("priority"))
            self._base_priority = max(self._base_priority, checkpoint.priority)
            page = checkpoint.page
        if self._before_eviction:
            self._before_eviction(page, checkpoint)
        if checkpoint:
            self._drop_checkpoint(checkpoint)
        else:
            self._free(page)

    def _free(self, page: Page) -> None:
        del self._evictable[page]
        self.tree.remove_leaf(page)
        self._free_numbers.append(page.number)

    # State checkpoints

    def admits(self, checkpoint: StateCheckpoint) -> bool:
        """Whether a new checkpoint would evict no better one. If not, it counts as evicted."""
        if len(self._free_numbers) + len(self._evictable) >= self.checkpoint_pages:
            return True
        priority = self._priority(checkpoint)
        if any(other.priority <= priority for other in self._evictable_checkpoints):
            return True
        self._base_priority = priority
        return False

    def add_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        """Gives it storage, which must be available. The caller holds the pages up to its own."""
        checkpoint.storage = [self._allocate() for _ in range(self.checkpoint_pages)]
        checkpoint.page.checkpoints.append(checkpoint)
        for page in checkpoint.page.path():
            page.num_dependents += 1
        self._evictable_checkpoints[checkpoint] = None
        self.touch(checkpoint)

    def touch(self, checkpoint: StateCheckpoint) -> None:
        """Counts it as just used."""
        checkpoint.priority = self._priority(checkpoint)

    def _priority(self, checkpoint: StateCheckpoint) -> float:
        """Its worth is the pages that it saves, over those that it needs with its own."""
        if not checkpoint.num_tokens_saved:
            return 0
        token_pages = checkpoint.num_tokens_saved / PAGE_SIZE
        return self._base_priority + token_pages / (token_pages + self.checkpoint_pages)

    def _drop_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        del self._evictable_checkpoints[checkpoint]
        checkpoint.page.checkpoints.remove(checkpoint)
        self._free_numbers += checkpoint.storage
        for page in reversed(checkpoint.page.path()):
            page.num_dependents -= 1
            self._cache_if_unused(page)

    # Copies between tiers

    @contextmanager
    def holding(self, path: Sequence[Page], checkpoint: StateCheckpoint | None) -> Iterator[None]:
        """Keeps a cached text and its checkpoint from being evicted."""
        self.hold(path)
        if checkpoint:
            del self._evictable_checkpoints[checkpoint]
            self.num_held += self.checkpoint_pages
        yield
        if checkpoint:
            self._evictable_checkpoints[checkpoint] = None
            self.num_held -= self.checkpoint_pages
        self.release(path)

    def add_copy(
        self, path: Sequence[Page], checkpoint: StateCheckpoint | None
    ) -> tuple[list[Page], dict[int, int]]:
        """Caches another tier's text and its checkpoint here, unless there is no room.

        Returns the text's pages here, and the pages to copy: the target for each source's number.
        """
        pages = self.tree.find_copy(path)
        num_needed = len(path) - sum(page.ref_count > 0 for page in pages)
        if num_needed + (self.checkpoint_pages if checkpoint else 0) > self.num_available:
            return [], {}
        self.hold(pages)
        targets = {}
        for source in path[len(pages) :]:
            page = self.append_page(pages, source.scope)
            page.tokens = source.tokens
            targets[source.number] = page.number
        for source, page in zip(path, pages, strict=True):
            page.end_positions |= source.end_positions
        known_positions = [known.position for known in pages[-1].checkpoints]
        if checkpoint and checkpoint.position not in known_positions:
            copy = replace(checkpoint, page=pages[-1])
            self.add_checkpoint(copy)
            targets.update(zip(checkpoint.storage, copy.storage, strict=True))
        self.release(pages)
        return pages, targets
