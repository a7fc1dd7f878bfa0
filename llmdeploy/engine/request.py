"""What a caller asks of the engine, and what it gets back.

The engine's own progress with a request is private to it, and lives in `sequence.py`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from llmdeploy.engine.thinking_budget import ThinkingBudget
from llmdeploy.images.loading import PromptImage
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.grammar import GrammarMatcher


@dataclass(eq=False, slots=True)
class RequestOutput:
    """What has come of a request so far. Any thread may read it. Times are `perf_counter`'s."""

    # Written by the scheduler, when it first admits the request.
    slot: int = -1
    start_time: float = 0.0
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache

    # Written by the output processor.
    tokens: list[int] = field(default_factory=list)  # generated so far, without the prompt
    prompt_logits: list[np.ndarray] = field(default_factory=list)  # a block of rows for each step
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # draft tokens that the model confirmed
    finished: bool = False  # `on_token` asked to stop, or the request failed

    # Written by the caller, through `Request.cancel`.
    cancelled: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """One prompt to continue. It is submitted once, and its results collect in `output`."""

    prompt: list[int]
    images: Sequence[PromptImage] = ()
    max_tokens: int

    sampling: Sampling
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Requests may share a grammar, since the engine works on a fork.
    grammar: GrammarMatcher | None = None
    thinking_budget: ThinkingBudget | None = None

    # The answers to one API request have the same client, and get one share of slots and steps.
    client: Hashable = field(default_factory=object)
    use_prefix_cache: bool = True  # whether it may read the prefix cache, and add to it
    cache_scope: bytes = b""  # it shares cached tokens only with requests of the same scope
    speculate: bool = True
    # Nothing is computed until `Engine.run_until`. `bench` times prefill and decode apart that way.
    start_paused: bool = False
    # Instead of sampling, the engine puts the logits of every prompt token in the output. It then
    # calls `on_token` once, with a meaningless token.
    return_prompt_logits: bool = False

    # The callbacks run on the engine's thread.
    # `on_token` returns whether to go on. The request keeps its slot until that is False, even
    # after `max_tokens`, or until it fails or is cancelled.
    on_token: Callable[[int], bool]
    on_error: Callable[[Exception], object]
    on_logits: Callable[[np.ndarray], None] | None = None  # gets a token's logits before the token

    output: RequestOutput = field(default_factory=RequestOutput, init=False)

    def cancel(self) -> None:
        """Stops the callbacks, and frees the request's slot and pages. Any thread may call it."""
        self.output.cancelled = True
