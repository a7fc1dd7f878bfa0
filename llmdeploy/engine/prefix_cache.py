"""The prefix cache's policy: where a sequence may resume, and what it leaves for later ones."""

from collections.abc import Sequence

from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.page_pool import PagePool
from llmdeploy.engine.prefix_tree import (
    PrefixHit,
    StateCheckpoint,
    common_prefix_length,
    round_down_to_page,
)
from llmdeploy.engine.sequence import AwaitedPrefix, SequenceState
from llmdeploy.plans.capacity import Capacity
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

# The next turn of a chat often differs from this turn's prompt in its last few tokens.
_UNSTABLE_SUFFIX_TOKENS = 8
# A checkpoint, a copy from the host or a wait for another sequence must spare so many tokens.
_MIN_GAIN = 16


class PrefixCachePolicy:
    def __init__(self, kv_cache: KVCacheManager, capacity: Capacity) -> None:
        self._kv_cache = kv_cache
        self._capacity = capacity
        self._rollback_limit = kv_cache.rollback_limit

    # Before a sequence runs

    def find_hit(self, sequence: SequenceState) -> PrefixHit:
        return self._find_hit_in(self._kv_cache.device, sequence)

    def improve_from_host(self, sequence: SequenceState, hit: PrefixHit) -> PrefixHit:
        """Returns the hit to use instead, after loading a longer one from the host cache."""
        host_hit = self._find_hit_in(self._kv_cache.host, sequence)
        if host_hit.num_tokens < hit.num_tokens + _MIN_GAIN:
            return hit
        self._kv_cache.load_from_host(host_hit)
        return self.find_hit(sequence)

    def _find_hit_in(self, pool: PagePool, sequence: SequenceState) -> PrefixHit:
        tokens = sequence.tokens if sequence.cacheable else []
        max_tokens = len(sequence.tokens) - 1  # the last token must run, for its logits
        while True:
            hit = pool.tree.find_prefix(tokens, sequence.scope, max_tokens)
            max_tokens = self._back_out_of_image(sequence, hit.num_tokens)
            if max_tokens == hit.num_tokens:
                return hit

    def await_prefix(
        self, sequence: SequenceState, hit: PrefixHit, running: Sequence[SequenceState]
    ) -> AwaitedPrefix | None:
        """Finds an older sequence that is about to compute more of the same prompt.

        If the model needs one, that sequence will save a checkpoint where the two part.
        """
        best = None
        min_position = hit.num_tokens + _MIN_GAIN
        for other in running:
            if other.scope != sequence.scope or other.arrival > sequence.arrival:
                continue
            if other.is_decoding or not other.cacheable or not sequence.cacheable:
                continue
            awaited = AwaitedPrefix(other, self._last_shared_position(sequence, other))
            if awaited.position >= min_position and awaited.is_pending:
                best = awaited
                min_position = awaited.position + 1
        if best and self._rollback_limit is not None:
            best.sequence.planned_checkpoints[best.position] = True
        return best

    def _last_shared_position(self, sequence: SequenceState, other: SequenceState) -> int:
        if self._rollback_limit != 0 and sequence.tokens == other.request.prompt:
            return len(sequence.tokens)
        num_common = common_prefix_length(sequence.tokens, other.tokens)
        return self._last_page_boundary(sequence, min(num_common, len(sequence.tokens) - 1))

    def plan_checkpoints(self, sequence: SequenceState, hit: PrefixHit) -> dict[int, bool]:
        """Returns the positions in the prompt from which later requests are likely to resume.

        With each comes whether it is a branch point.
        """
        if self._rollback_limit is None or not sequence.cacheable:
            return {}
        end = sequence.num_prompt_tokens
        if self._rollback_limit == 0:
            # A recurrent state cannot roll back, so it is saved where a hit is allowed to end.
            stable_end = self._last_page_boundary(sequence, end - _UNSTABLE_SUFFIX_TOKENS)
            end = stable_end or self._last_page_boundary(sequence, end - 1)

        planned = {}
        if end >= hit.num_tokens + _MIN_GAIN and not sequence.has_private_scope:
            planned[end] = False
        # Where this prompt branches off an earlier one, others probably will too.
        branch_point = self._last_page_boundary(sequence, hit.branch_point)
        if hit.num_tokens + PAGE_SIZE <= branch_point <= end:
            planned[branch_point] = True
        return planned

    # While it runs, and when it stops

    def cache_computed_tokens(self, sequence: SequenceState) -> None:
        """Labels the sequence's pages with their tokens, which lets later prompts find them."""
        if not sequence.cacheable:
            return
        # With async scheduling, a token can be in a step before the host knows its value.
        end = min(sequence.num_computed_tokens, len(sequence.tokens))
        pages = sequence.pages
        for index in reversed(range(ceil_div(end, PAGE_SIZE))):
            if len(pages[index].tokens) == PAGE_SIZE:
                break
            page_start = index * PAGE_SIZE
            pages[index].tokens = sequence.tokens[page_start : min(end, page_start + PAGE_SIZE)]
        if end >= sequence.num_prompt_tokens:
            _mark_end(sequence, sequence.num_prompt_tokens)

    def cache_prefill(self, sequence: SequenceState) -> None:
        """Follows each chunk of a prompt, and saves a checkpoint if one is planned at its end."""
        self.cache_computed_tokens(sequence)
        is_branch_point = sequence.planned_checkpoints.pop(sequence.num_computed_tokens, None)
        if is_branch_point is None or not sequence.cacheable:
            return
        # A conversation that has gone on will hardly return to where its earlier turns ended.
        start = 0
        for earlier in _checkpoints_before(sequence):
            if earlier.position == sequence.num_computed_tokens:
                earlier.is_branch_point = True  # another sequence has just saved the same
                return
            if earlier.is_branch_point or earlier.num_hits > 1:
                start = earlier.position
                break
            earlier.num_tokens_saved = 0
            self._kv_cache.device.touch(earlier)
        self._save_checkpoint(sequence, start, is_branch_point=is_branch_point)

    def cache_last_position(self, sequence: SequenceState) -> None:
        """Lets the next turn, or the sequence itself after a preemption, resume where it stops."""
        self.cache_computed_tokens(sequence)
        end = min(sequence.num_computed_tokens, len(sequence.tokens))
        if not sequence.cacheable or (sequence.has_ended and sequence.has_private_scope):
            return
        if end >= sequence.num_prompt_tokens:
            _mark_end(sequence, end)
        elif end % PAGE_SIZE:
            return  # no hit may end inside a prompt's page
        if self._rollback_limit is not None and end == sequence.num_computed_tokens:
            start = max((earlier.position for earlier in _checkpoints_before(sequence)), default=0)
            if end >= start + _MIN_GAIN:
                self._save_checkpoint(sequence, start, is_branch_point=False)

    def _save_checkpoint(self, sequence: SequenceState, start: int, is_branch_point: bool) -> None:
        """Without this checkpoint, a request would have to resume at `start`."""
        position = sequence.num_computed_tokens
        checkpoint = StateCheckpoint(
            position=position,
            page=sequence.pages[(position - 1) // PAGE_SIZE],
            num_tokens_saved=position - start,
            is_branch_point=is_branch_point,
            num_accepted=sequence.last_num_accepted,
            num_rejected=sequence.last_num_rejected,
        )
        self._kv_cache.save_checkpoint(sequence, checkpoint)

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


def _mark_end(sequence: SequenceState, position: int) -> None:
    sequence.pages[(position - 1) // PAGE_SIZE].end_positions.add(position)


def _checkpoints_before(sequence: SequenceState) -> list[StateCheckpoint]:
    """Returns the checkpoints in the sequence's pages, the latest first.

    A turn resumes from a copy of the last turn's partly filled page, so this includes those too.
    """
    checkpoints = []
    for page in sequence.pages:
        assert page.parent
        for sibling in page.parent.children:
            for checkpoint in sibling.checkpoints:
                length = (checkpoint.position - 1) % PAGE_SIZE + 1
                if sibling.tokens[:length] == page.tokens[:length]:
                    checkpoints.append(checkpoint)
    return sorted(checkpoints, key=lambda checkpoint: -checkpoint.position)
