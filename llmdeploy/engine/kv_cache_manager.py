"""Allocates the pages of the KV cache, and keeps the prefix cache: a tree of the pages' tokens.

A page (a block, in vLLM) is shared once it is full, and copied while it is not. Sliding windows and
recurrent layers keep their state in a sequence's slot and overwrite it as they go. A model with
such layers can therefore resume only where a state checkpoint has saved that state.

Clients can see how much of a prompt was cached. So each scope has a tree of its own, and a hit ends
only at a whole page or where an earlier prompt or answer ended: a hit that could end anywhere would
give away an earlier prompt token by token.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmdeploy.plans.capacity import Capacity
from llmdeploy.runner.batch import StateCopy
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

_ROOT = -1  # the number of a tree's root, which stands for no page on the device


@dataclass(eq=False)
class Page:
    """One use of a page on the device. After an eviction, its number goes to a new Page."""

    number: int
    parent: Page | None = None
    children: list[Page] = field(default_factory=list)
    ref_count: int = 0  # running sequences that hold it
    tokens: list[int] = field(default_factory=list)  # computed so far; later ones are only appended
    # The positions within this page at which a prompt or an answer ended.
    end_positions: set[int] = field(default_factory=set)
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    scope: bytes = b""  # set only on a root


@dataclass(frozen=True, eq=False)
class StateCheckpoint:
    """A spare slot that holds a sequence's sliding windows and recurrent state at `position`."""

    slot: int
    position: int
    page: Page  # holds the token before `position`


@dataclass(frozen=True, kw_only=True)
class PrefixHit:
    """The start of a prompt that need not be computed."""

    num_tokens: int
    pages: list[Page]
    checkpoint: StateCheckpoint | None
    # The tokens in whole pages that an earlier prompt had too. Without a checkpoint to resume from,
    # these can be many more than `num_tokens`.
    num_common_tokens: int


class KVCacheManager:
    def __init__(self, capacity: Capacity, rollback_limit: int | None) -> None:
        """`rollback_limit` is how many tokens before a checkpoint a sequence can resume.

        It is None for a model that needs no checkpoints.
        """
        self._rollback_limit = rollback_limit
        self._roots: dict[bytes, Page] = {}  # for each scope that has pages
        self._free_page_numbers = list(reversed(range(capacity.pool_pages)))
        # Cached pages that no sequence holds, least recently used first. A child always comes
        # before its parent, so the first one is a leaf.
        self._evictable: OrderedDict[Page, None] = OrderedDict()
        # The checkpoints' slots follow those of the running sequences.
        end_slot = capacity.parallel + capacity.state_checkpoints
        self._free_checkpoint_slots = list(range(capacity.parallel, end_slot))
        self._checkpoints: OrderedDict[StateCheckpoint, None] = OrderedDict()  # least recent first

    @property
    def num_available_pages(self) -> int:
        return len(self._free_page_numbers) + len(self._evictable)

    def find_prefix(self, prompt: Sequence[int], scope: bytes, max_tokens: int) -> PrefixHit:
        """Returns the longest hit of at most `max_tokens`."""
        num_tokens = 0
        num_common_tokens = 0
        last_page: Page | None = None
        checkpoint: StateCheckpoint | None = None
        for page, page_start, match_end in self._matching_pages(prompt, scope):
            limit = min(match_end, max_tokens)
            page_boundary = round_down_to_page(limit)
            num_common_tokens = max(num_common_tokens, page_boundary)
            ends = [end for end in (page_start, page_boundary, *page.end_positions) if end <= limit]
            if match_end == len(prompt) == max_tokens + 1 and match_end in page.end_positions:
                # This very prompt came before. Only its last token is run again, for the logits.
                ends.append(max_tokens)
            for end, checkpoint_for_end in self._resumable_ends(page, ends):
                if end > num_tokens:
                    num_tokens = end
                    last_page = page
                    checkpoint = checkpoint_for_end
        return PrefixHit(
            num_tokens=num_tokens,
            pages=_path_from_root(last_page)[: ceil_div(num_tokens, PAGE_SIZE)],
            checkpoint=checkpoint,
            num_common_tokens=num_common_tokens,
        )

    def _matching_pages(
        self, prompt: Sequence[int], scope: bytes
    ) -> Iterator[tuple[Page, int, int]]:
        """Yields each page on the prompt's path, its start, and where it stops matching."""
        parents = [self._roots[scope]] if scope in self._roots else []
        for page_start in range(0, len(prompt) + 1, PAGE_SIZE):
            tokens = list(prompt[page_start : page_start + PAGE_SIZE])
            full_matches = []
            for page in (child for parent in parents for child in parent.children):
                # Even a page that does not match may have a checkpoint to roll back from.
                if page.tokens[:1] == tokens[:1] or page.checkpoints:
                    num_matching = _common_prefix_length(page.tokens, tokens)
                    yield page, page_start, page_start + num_matching
                    if num_matching == PAGE_SIZE:
                        full_matches.append(page)
            if not full_matches:
                return
            parents = full_matches

    def _resumable_ends(
        self, page: Page, ends: list[int]
    ) -> list[tuple[int, StateCheckpoint | None]]:
        """Returns the ends at which the model can resume, each with the checkpoint it needs."""
        if self._rollback_limit is None:
            return [(end, None) for end in ends]
        return [
            (end, checkpoint)
            for checkpoint in page.checkpoints
            for end in ends
            if checkpoint.position - self._rollback_limit <= end <= checkpoint.position
        ]

    def acquire_prefix(
        self, hit: PrefixHit, slot: int, scope: bytes
    ) -> tuple[list[Page], StateCopy | None]:
        """Returns a sequence's first pages, and any copy that must come before its first step."""
        num_full_pages, num_partial_tokens = divmod(hit.num_tokens, PAGE_SIZE)
        pages = hit.pages[:num_full_pages]
        for page in pages:
            page.ref_count += 1
            self._evictable.pop(page, None)

        copy = None
        if checkpoint := hit.checkpoint:
            self._checkpoints.move_to_end(checkpoint)
            copy = StateCopy(slot=checkpoint.slot, to_slot=slot, position=checkpoint.position)
        if num_partial_tokens:
            # `append_page` may evict the source, but nothing overwrites it before the copy.
            source = hit.pages[num_full_pages]
            self.append_page(pages, scope)
            pages[-1].tokens = source.tokens[:num_partial_tokens]
            copy = (copy or StateCopy())._replace(page=source.number, to_page=pages[-1].number)
        return pages, copy

    def append_page(self, pages: list[Page], scope: bytes) -> None:
        """Adds an empty page to a sequence's pages. One must be available."""
        if not self._free_page_numbers:
            self._evict(next(iter(self._evictable)))
        parent = pages[-1] if pages else self._roots.setdefault(scope, Page(_ROOT, scope=scope))
        page = Page(self._free_page_numbers.pop(), parent=parent, ref_count=1)
        parent.children.append(page)
        pages.append(page)

    def release(self, pages: Sequence[Page]) -> None:
        """Gives back a sequence's pages. Those with tokens stay cached until they are evicted."""
        for page in reversed(pages):
            page.ref_count -= 1
            if not page.ref_count:
                self._evictable[page] = None
                if not page.tokens:
                    self._evict(page)

    def _evict(self, page: Page) -> None:
        parent = page.parent
        assert parent and not page.children
        del self._evictable[page]
        parent.children.remove(page)
        if parent.number == _ROOT and not parent.children:
            del self._roots[parent.scope]
        self._free_page_numbers.append(page.number)
        for checkpoint in list(page.checkpoints):
            self._drop_checkpoint(checkpoint)

    def save_checkpoint(self, pages: Sequence[Page], slot: int, position: int) -> StateCopy:
        """Adds a checkpoint of a sequence at `position`, and returns the copy that fills it."""
        if not self._free_checkpoint_slots:
            self._drop_checkpoint(next(iter(self._checkpoints)))
        page = pages[(position - 1) // PAGE_SIZE]
        checkpoint = StateCheckpoint(self._free_checkpoint_slots.pop(), position, page)
        page.checkpoints.append(checkpoint)
        self._checkpoints[checkpoint] = None
        return StateCopy(slot=slot, to_slot=checkpoint.slot, position=position)

    def _drop_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        del self._checkpoints[checkpoint]
        checkpoint.page.checkpoints.remove(checkpoint)
        self._free_checkpoint_slots.append(checkpoint.slot)


def round_down_to_page(position: int) -> int:
    return position // PAGE_SIZE * PAGE_SIZE


def _path_from_root(page: Page | None) -> list[Page]:
    path = []
    while page and page.number != _ROOT:
        path.append(page)
        page = page.parent
    return path[::-1]


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    if first == second:  # the usual case, and much faster than the loop
        return len(first)
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))
