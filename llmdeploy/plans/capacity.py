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
    image_embed_dim: int = 0  # the model's, if the batch can carry image embeddings
    mtp: bool = False  # it runs only the model's MTP layer


class Capacity(StrictModel):
    context: int  # tokens of one request
    parallel: int  # requests that run at once, each in a slot
    cache_tokens: int  # of the KV cache, which all requests share
    cache_type: str
    steps: tuple[StepShape, ...]  # from the smallest up
    prefix_cache: bool = False
    # If an image's tokens all attend to each other, the most that one has.
    bidirectional_image_tokens: int = 0
    draft_tokens: int = 0  # the most that a step verifies for one request
    spare_pages: int = 0  # in the pool beyond `cache_tokens`, so that state checkpoints have room
    host_cache_tokens: int = 0  # of the prefix cache's second tier

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context, PAGE_SIZE)

    @property
    def pool_pages(self) -> int:
        """The pages of the KV cache. Each whole context in it is rounded up to whole pages."""
        contexts, rest = divmod(self.cache_tokens, self.context)
        return contexts * self.pages_per_sequence + ceil_div(rest, PAGE_SIZE) + self.spare_pages

    @property
    def host_cache_pages(self) -> int:
        return ceil_div(self.host_cache_tokens, PAGE_SIZE)

    def ring_pages(self, sliding_window: int) -> int:
        """A sliding-window layer gives each slot a ring of pages for one window and one step."""
        span = sliding_window - 1 + self.steps[-1].tokens
        return min(ceil_div(span, PAGE_SIZE) + 1, self.pages_per_sequence)

    def checkpoint_entries(self, spec: StateSpec) -> int:
        """What a state checkpoint holds of an array that is not in the pool.

        Of a sliding window it has one page more, so that a request can resume a bit earlier.
        """
        if not spec.paged:
            return 1
        window_pages = ceil_div(spec.sliding_window, PAGE_SIZE) + 1
        return min(window_pages + 1, self.ring_pages(spec.sliding_window))

    def state_entries(self, spec: StateSpec) -> int:
        """The first dimension of a block's state array."""
        if spec.in_pool:
            return self.pool_pages
        if spec.paged:
            return self.parallel * self.ring_pages(spec.sliding_window)
        return self.parallel
