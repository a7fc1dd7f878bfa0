"""The prefix cache's index: a tree of pages by their tokens, like SGLang's radix tree.

A page (a block, in vLLM) is shared once it is full, and copied while it is not. Sliding windows and
recurrent layers keep their state in a sequence's slot and overwrite it as they go. A model with
such layers can therefore resume only where a state checkpoint has saved that state.

Clients can see how much of a prompt was cached. So each scope has a tree of its own, and a hit ends
only at a whole page or where an earlier prompt or answer ended: a hit that could end anywhere would
give away an earlier prompt token by token.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

_ROOT = -1  # the number of a tree's root, which stands for no page in memory
_INVALID_TOKEN = -1  # no prompt holds it


@dataclass(eq=False)
class Page:
    """One use of a page of a pool. After an eviction, its number goes to a new Page."""

    number: int
    scope: Hashable
    parent: Page | None = None  # None for a root, and after an eviction
    children: list[Page] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # computed so far; later ones are only appended
    # The positions within this page at which a prompt or an answer ended.
    end_positions: set[int] = field(default_factory=set)
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    ref_count: int = 0  # running sequences that hold it
    num_dependents: int = 0  # checkpoints in this page or after it, which are useless without it
    host_copy: Page | None = None

    def path(self) -> list[Page]:
        """Returns the pages from the start of the text up to this one."""
        pages = []
        page = self
        while page.parent:
            pages.append(page)
            page = page.parent
        return pages[::-1]

    def invalidate(self) -> None:
        """Makes sure that no prompt matches it."""
        self.tokens = [_INVALID_TOKEN] * len(self.tokens)

    @property
    def is_valid(self) -> bool:
        return bool(self.tokens) and self.tokens[0] != _INVALID_TOKEN


@dataclass(eq=False, kw_only=True)
class StateCheckpoint:
    """A sequence's sliding windows and recurrent state at `position`, kept in pages of the pool."""

    position: int
    page: Page  # holds the token before `position`
    num_tokens_saved: int  # that would be computed again without it; 0 once a later one replaces it
    is_branch_point: bool = False  # several texts go on from it, so no later one replaces it
    # What became of the draft tokens in the step before it. The state holds them apart still.
    num_accepted: int = 0
    num_rejected: int = 0

    storage: Sequence[int] = ()  # the numbers of the pages that hold it
    priority: float = 0  # the lowest is evicted first
    num_hits: int = 0


@dataclass(frozen=True, kw_only=True)
class PrefixHit:
    """The start of a text that need not be computed."""

    num_tokens: int
    pages: list[Page]
    checkpoint: StateCheckpoint | None
    # The last page boundary before it parts from every earlier text; 0 if it just continues one.
    # Without a checkpoint to resume from, this can be far beyond `num_tokens`.
    branch_point: int

    @property
    def full_pages(self) -> list[Page]:
        return self.pages[: self.num_tokens // PAGE_SIZE]


class PrefixTree:
    def __init__(self, rollback_limit: int | None) -> None:
        """`rollback_limit` is how many tokens before a checkpoint a sequence can resume.

        It is None for a model that needs no checkpoints.
        """
        self._rollback_limit = rollback_limit
        self._roots: dict[Hashable, Page] = {}  # for each scope that has pages

    def add_page(self, number: int, parent: Page | None, scope: Hashable) -> Page:
        """A page without a parent starts a text."""
        if parent is None:
            parent = self._roots.setdefault(scope, Page(_ROOT, scope))
        page = Page(number, scope, parent)
        parent.children.append(page)
        return page

    def remove_leaf(self, page: Page) -> None:
        parent = page.parent
        assert parent and not page.children
        parent.children.remove(page)
        page.parent = None
        if parent.number == _ROOT and not parent.children:
            del self._roots[page.scope]

    def first_pages(self, scope: Hashable) -> list[Page]:
        return self._roots[scope].children if scope in self._roots else []

    def pages_of(self, scope: Hashable) -> list[Page]:
        """Returns all pages of a scope, with each child before its parent."""
        pages = []
        level = self.first_pages(scope)
        while level:
            pages += level
            level = [child for page in level for child in page.children]
        return pages[::-1]

    def find_copy(self, path: Sequence[Page]) -> list[Page]:
        """Returns this tree's pages with the tokens of another tree's path, as far as they go."""
        copies = []
        candidates = self.first_pages(path[0].scope)
        for page in path:
            length = len(page.tokens)
            copy = next(
                (other for other in candidates if other.tokens[:length] == page.tokens), None
            )
            if copy is None:
                break
            copies.append(copy)
            candidates = copy.children
        return copies

    def find_prefix(self, tokens: Sequence[int], scope: Hashable, max_tokens: int) -> PrefixHit:
        """Returns the longest hit of at most `max_tokens`."""
        num_tokens = 0
        longest_match = 0
        branch_point = 0
        last_page: Page | None = None
        checkpoint: StateCheckpoint | None = None
        for page, page_start, match_end in self._matching_pages(tokens, scope):
            limit = min(match_end, max_tokens)
            page_boundary = round_down_to_page(limit)
            if match_end > longest_match:
                longest_match = match_end
                earlier_text_goes_on = page.children or match_end < page_start + len(page.tokens)
                branch_point = page_boundary if earlier_text_goes_on else 0
            ends = [end for end in (page_start, page_boundary, *page.end_positions) if end <= limit]
            if match_end == len(tokens) == max_tokens + 1 and match_end in page.end_positions:
                # This very prompt came before. Only its last token is run again, for the logits.
                ends.append(max_tokens)
            for end, checkpoint_for_end in self._resumable_ends(page, ends):
                if end > num_tokens:
                    num_tokens = end
                    last_page = page
                    checkpoint = checkpoint_for_end
        return PrefixHit(
            num_tokens=num_tokens,
            pages=last_page.path()[: ceil_div(num_tokens, PAGE_SIZE)] if last_page else [],
            checkpoint=checkpoint,
            branch_point=branch_point,
        )

    def _matching_pages(
        self, tokens: Sequence[int], scope: Hashable
    ) -> Iterator[tuple[Page, int, int]]:
        """Yields each page on the text's path, its start, and where it stops matching."""
        candidates = self.first_pages(scope)
        for page_start in range(0, len(tokens) + 1, PAGE_SIZE):
            wanted = list(tokens[page_start : page_start + PAGE_SIZE])
            full_matches = []
            for page in candidates:
                # Even a page that does not match may have a checkpoint to roll back from.
                if page.tokens[:1] == wanted[:1] or (page.checkpoints and page.is_valid):
                    num_matching = common_prefix_length(page.tokens, wanted)
                    yield page, page_start, page_start + num_matching
                    if num_matching == PAGE_SIZE:
                        full_matches.append(page)
            if not full_matches:
                return
            candidates = [child for page in full_matches for child in page.children]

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


def round_down_to_page(position: int) -> int:
    return position // PAGE_SIZE * PAGE_SIZE


def common_prefix_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    # Comparing a page at a time is much faster than a loop over the tokens.
    start = 0
    while start < length and first[start : start + PAGE_SIZE] == second[start : start + PAGE_SIZE]:
        start += PAGE_SIZE
    return next((i for i in range(start, length) if first[i] != second[i]), length)
