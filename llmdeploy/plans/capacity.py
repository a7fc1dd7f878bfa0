"""How many requests and tokens a Plan has room for, and the sizes that its step is compiled for."""

from llmdeploy.arch.state import StateSpec
from llmdeploy.spec.values import StrictModel
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE


class StepShape(StrictModel):
    """A size that the step is compiled for. A batch is padded to the first that holds it."""

    tokens: int
    sequences: int
    logit_rows: int  # tokens whose logits it gives
    image_embed_dim: int = 0  # the model's hidden size, if the batch can carry image embeddings
    mtp: bool = False  # it runs only the model's MTP layer


class Capacity(StrictModel):
    context: int  # tokens of one request
    parallel: int  # requests that run at once, each in a slot
    cache_tokens: int  # of the KV cache, which all requests share
    cache_type: str
    steps: tuple[StepShape, ...]  # from the smallest up
    prefix_cache: bool = False
    bidirectional_image_tokens: int = (
        0  # if an image's tokens all attend to each other, the most that one has
    )
    draft_tokens: int = 0  # the most that a step verifies for one request

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, PAGE_SIZE)

    @property
    def pool_pages(self) -> int:
        """The pages of the KV cache. Each whole context in it is rounded up to whole pages."""
        contexts, rest = divmod(self.cache_tokens, self.context)
        return contexts * self.pages_per_sequence + ceil_div(rest, PAGE_SIZE)

    @property
    def state_checkpoints(self) -> int:
        """Spare slots, in which the prefix cache keeps sliding windows and recurrent states."""
        return max(2, ceil_div(self.parallel, 2)) if self.prefix_cache else 0

    def ring_pages(self, sliding_window: int) -> int:
        """A sliding-window layer gives each slot a ring of pages for one window and one step."""
        span = sliding_window - 1 + self.steps[-1].tokens
        return min(ceil_div(span, PAGE_SIZE) + 1, self.pages_per_sequence)

    def checkpoint_pages(self, sliding_window: int) -> int:
        """A checkpoint holds a window and one more page, so a request can resume a bit earlier."""
        return min(ceil_div(sliding_window, PAGE_SIZE) + 2, self.ring_pages(sliding_window))

    def state_entries(self, spec: StateSpec) -> int:
        """The first dimension of a block's state array."""
        if not spec.paged:
            return self.parallel + self.state_checkpoints
        if not spec.sliding_window:
            return self.pool_pages
        for_slots = self.parallel * self.ring_pages(spec.sliding_window)
        return for_slots + self.state_checkpoints * self.checkpoint_pages(spec.sliding_window)
