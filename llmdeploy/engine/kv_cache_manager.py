"""Gives sequences their pages of the KV cache, and moves what is cached between its two tiers.

The first tier is the pool that the kernels read. What it evicts goes to the host cache, if the plan
has one, and comes back when a request needs it. This module only keeps the books. It lists the
copies that follow from them, and the engine has the runner make those before the next step.
"""

from collections.abc import Hashable

from llmdeploy.engine.page_pool import PagePool
from llmdeploy.engine.prefix_tree import Page, PrefixHit, StateCheckpoint
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.plans.capacity import Capacity
from llmdeploy.runner.cache_copy import CacheCopy, CopyKind
from pallas_kernels.heads import PAGE_SIZE


class KVCacheManager:
    def __init__(
        self, capacity: Capacity, *, rollback_limit: int | None, checkpoint_pages: int
    ) -> None:
        self.rollback_limit = rollback_limit
        self.pending_copies: list[CacheCopy] = []  # to be made in order
        self.host = PagePool(
            capacity.host_cache_pages,
            rollback_limit=rollback_limit,
            checkpoint_pages=checkpoint_pages,
        )
        self.device = PagePool(
            capacity.pool_pages,
            rollback_limit=rollback_limit,
            checkpoint_pages=checkpoint_pages,
            before_eviction=self._offload if capacity.host_cache_pages else None,
        )

    # A sequence's pages

    def acquire_prefix(self, sequence: SequenceState, hit: PrefixHit) -> None:
        """Gives a sequence that has a slot the pages and the state of its hit."""
        sequence.pages = hit.full_pages
        sequence.page_table[: len(sequence.pages)] = [page.number for page in sequence.pages]
        self.device.hold(sequence.pages)
        if checkpoint := hit.checkpoint:
            checkpoint.num_hits += 1
            self.device.touch(checkpoint)
            self.pending_copies.append(
                CacheCopy(
                    CopyKind.RESTORE_CHECKPOINT,
                    sources=checkpoint.storage,
                    targets=[sequence.slot],
                    position=checkpoint.position,
                )
            )
        if num_partial_tokens := hit.num_tokens % PAGE_SIZE:
            # This may evict the source, but nothing overwrites it before the copy.
            self.allocate(sequence, hit.num_tokens)
            source = hit.pages[-1]
            target = sequence.pages[-1]
            target.tokens = source.tokens[:num_partial_tokens]
            self.pending_copies.append(CacheCopy(CopyKind.PAGE, [source.number], [target.number]))

    def allocate(self, sequence: SequenceState, num_tokens: int) -> None:
        """Adds pages until the sequence has room for so many tokens. They must be available."""
        while len(sequence.pages) * PAGE_SIZE < num_tokens:
            page = self.device.append_page(sequence.pages, sequence.scope)
            sequence.page_table[len(sequence.pages) - 1] = page.number

    def save_checkpoint(self, sequence: SequenceState, checkpoint: StateCheckpoint) -> None:
        """Saves the state in the sequence's slot, unless better uses fill the pool."""
        pool = self.device
        if not 0 < pool.checkpoint_pages <= pool.num_available:
            return
        # With a host cache, the checkpoint that it evicts is not lost.
        if self.host.num_pages or pool.admits(checkpoint):
            pool.add_checkpoint(checkpoint)
            self.pending_copies.append(
                CacheCopy(
                    CopyKind.SAVE_CHECKPOINT,
                    sources=[sequence.slot],
                    targets=checkpoint.storage,
                    position=checkpoint.position,
                )
            )

    def invalidate(self, sequence: SequenceState) -> None:
        """Makes sure that no prompt resumes from the sequence's pages, or from copies of them."""
        pages = [page for page in sequence.pages if page.tokens]
        if pages:
            for page in self.host.tree.find_copy(pages) + pages:
                page.invalidate()

    def drop_scope(self, scope: Hashable) -> None:
        self.device.drop_scope(scope)
        self.host.drop_scope(scope)

    # The host cache

    def load_from_host(self, hit: PrefixHit) -> None:
        """Caches a hit of the host cache in the pool too, if there is room."""
        path = hit.checkpoint.page.path() if hit.checkpoint else hit.pages
        # Making room in the pool sends other pages to the host, which must not evict these.
        with self.host.holding(path, hit.checkpoint):
            pages, targets = self.device.add_copy(path, hit.checkpoint)
        if hit.checkpoint:
            self.host.touch(hit.checkpoint)
        for page, host_page in zip(pages, path, strict=False):
            if page.tokens == host_page.tokens:
                page.host_copy = host_page
        self._copy_pages(CopyKind.FROM_HOST, targets)

    def _offload(self, page: Page, checkpoint: StateCheckpoint | None) -> None:
        """Copies the text that ends in a page to the host, with its checkpoint if it needs one."""
        if checkpoint:
            is_useful = checkpoint.num_tokens_saved > 0
        else:
            is_useful = self.rollback_limit is None and not _has_host_copy(page)
        if not is_useful:
            return
        path = page.path()
        if all(earlier.is_valid for earlier in path):
            host_pages, targets = self.host.add_copy(path, checkpoint)
            for copied, host_page in zip(path, host_pages, strict=False):
                copied.host_copy = host_page
            self._copy_pages(CopyKind.TO_HOST, targets)

    def _copy_pages(self, kind: CopyKind, targets: dict[int, int]) -> None:
        if targets:
            self.pending_copies.append(CacheCopy(kind, list(targets), list(targets.values())))


def _has_host_copy(page: Page) -> bool:
    copy = page.host_copy
    return copy is not None and copy.parent is not None and len(copy.tokens) >= len(page.tokens)
