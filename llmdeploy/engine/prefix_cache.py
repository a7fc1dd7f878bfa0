"""The prefix cache's policy: where a sequence may resume, and what it leaves for later ones."""

from collections.abc import Sequence

from llmdeploy.engine.kv_cache_manager import KVCacheManager, PrefixHit, round_down_to_page
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.plans.capacity import Capacity
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

# The next turn of a chat often differs from this turn's prompt in its last few tokens.
_UNSTABLE_SUFFIX_TOKENS = 8
# A checkpoint is saved only if it would spare at least so many tokens.
_MIN_CHECKPOINT_GAIN = 16
_INVALID_TOKEN = -1  # no prompt holds it


class PrefixCachePolicy:
    def __init__(
        self, kv_cache: KVCacheManager, capacity: Capacity, rollback_limit: int | None
    ) -> None:
        self._kv_cache = kv_cache
        self._capacity = capacity
        self._rollback_limit = rollback_limit

    def _applies_to(self, sequence: SequenceState) -> bool:
        return self._capacity.prefix_cache and sequence.cacheable

    def find_hit(self, sequence: SequenceState) -> PrefixHit:
        prompt = sequence.request.prompt if self._applies_to(sequence) else []
        max_tokens = sequence.num_prompt_tokens - 1  # the last token must run, for its logits
        while True:
            hit = self._kv_cache.find_prefix(prompt, sequence.request.cache_scope, max_tokens)
            max_tokens = self._back_out_of_image(sequence, hit.num_tokens)
            if max_tokens == hit.num_tokens:
                return hit

    def expects_longer_hit(
        self, sequence: SequenceState, hit: PrefixHit, running: Sequence[SequenceState]
    ) -> bool:
        """Whether a running sequence is about to compute one more page of the same prompt."""
        request = sequence.request
        next_page_end = hit.num_common_tokens + PAGE_SIZE
        if not self._applies_to(sequence) or next_page_end >= sequence.num_prompt_tokens:
            return False
        return any(
            self._applies_to(other)
            and other.request.cache_scope == request.cache_scope
            and other.num_runnable_tokens
            and other.num_computed_tokens < next_page_end
            and other.request.prompt[:next_page_end] == request.prompt[:next_page_end]
            for other in running
        )

    def checkpoint_positions(self, sequence: SequenceState, hit: PrefixHit) -> list[int]:
        """Returns the positions in the prompt from which later requests are likely to resume."""
        if self._rollback_limit is None or not self._applies_to(sequence):
            return []
        end = sequence.num_prompt_tokens
        if self._rollback_limit == 0:
            # A recurrent state cannot roll back, so it is saved where a hit is allowed to end.
            stable_end = self._last_page_boundary(sequence, end - _UNSTABLE_SUFFIX_TOKENS)
            end = stable_end or self._last_page_boundary(sequence, end - 1)

        positions = []
        # Where this prompt branches off an earlier one, others probably will too.
        branch_point = self._last_page_boundary(sequence, hit.num_common_tokens)
        if hit.num_tokens + PAGE_SIZE <= branch_point < end:
            positions.append(branch_point)
        if end >= hit.num_tokens + _MIN_CHECKPOINT_GAIN:
            positions.append(end)
        return positions

    def cache_computed_tokens(self, sequence: SequenceState) -> None:
        """Labels the sequence's pages with their tokens, which lets later prompts find them."""
        if not self._applies_to(sequence):
            return
        # With async scheduling, a token can be in a step before the host knows its value.
        end = min(sequence.num_computed_tokens, len(sequence.tokens))
        pages = sequence.pages
        for index in reversed(range(ceil_div(end, PAGE_SIZE))):
            if len(pages[index].tokens) == PAGE_SIZE:
                break
            page_start = index * PAGE_SIZE
            pages[index].tokens = sequence.tokens[page_start : min(end, page_start + PAGE_SIZE)]

        prompt_end = sequence.num_prompt_tokens
        if end >= prompt_end:
            pages[(prompt_end - 1) // PAGE_SIZE].end_positions.add(prompt_end)
            if sequence.has_ended:
                pages[(end - 1) // PAGE_SIZE].end_positions.add(end)

    def invalidate_pages(self, sequence: SequenceState) -> None:
        for page in sequence.pages:
            page.tokens = [_INVALID_TOKEN] * len(page.tokens)

    def _back_out_of_image(self, sequence: SequenceState, position: int) -> int:
        """Where an image's tokens attend to each other, a cache hit must not end inside one."""
        if self._capacity.bidirectional_image_tokens:
            for image in sequence.request.images:
                if image.start < position < image.end:
                    return image.start
        return position

    def _last_page_boundary(self, sequence: SequenceState, position: int) -> int:
        """Returns the last page boundary up to `position` at which a hit may end."""
        boundary = round_down_to_page(max(position, 0))
        while (image_start := self._back_out_of_image(sequence, boundary)) < boundary:
            boundary = round_down_to_page(image_start)
        return boundary
