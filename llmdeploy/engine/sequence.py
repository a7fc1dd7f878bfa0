"""The engine's state for one request, from its submission until it ends."""

import random
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from llmdeploy.engine.prefix_tree import Page
from llmdeploy.engine.request import Request
from llmdeploy.engine.thinking_budget import ThinkingTracker
from llmdeploy.images.loading import PromptImage
from llmdeploy.runner.batch import SequenceChunk
from llmdeploy.text.grammar import TokenConstraint


class EncodedImage(NamedTuple):
    image: PromptImage
    embeddings: np.ndarray  # a row for each of the image's tokens


class AwaitedPrefix(NamedTuple):
    """The start of a waiting sequence's prompt, which a running sequence is computing."""

    sequence: SequenceState
    position: int

    @property
    def is_pending(self) -> bool:
        sequence = self.sequence
        is_ahead = sequence.num_computed_tokens < self.position <= sequence.end_position
        return sequence.is_running and is_ahead


class SequenceState:
    """Its fields are grouped by the one class that writes them."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.output = request.output
        self.num_prompt_tokens = len(request.prompt)
        # The last token that is sampled is never run through the model.
        self.max_computed_tokens = self.num_prompt_tokens + request.max_tokens - 1

        # Written by the OutputProcessor: the text so far, and what may follow it.
        self.tokens = list(request.prompt)  # the prompt, then each generated token
        self.grammar: TokenConstraint | None = request.grammar.fork() if request.grammar else None
        self.thinking: ThinkingTracker | None = None
        if request.thinking_budget:
            self.thinking = ThinkingTracker(request.thinking_budget)
            self.grammar = self.thinking.constrain_next_token(self.grammar)

        # Written by the RequestQueue: the sequence's place in the queue and in the KV cache.
        self.arrival = 0  # lower for older sequences
        self.scope: Hashable = request.cache_scope  # of the prefix cache
        self.awaited: AwaitedPrefix | None = None
        self.num_overtaking_pages = 0  # taken by later sequences while it waited for pages
        self.num_preemptions = 0
        self.slot = -1  # indexes the state that the runner keeps for each running sequence
        self.pages: list[Page] = []  # after a preemption, those that it had
        self.page_table = np.zeros(0, np.int32)  # the numbers of `pages`, then padding
        # As of its latest admission: the tokens that it had, and how many of those were cached.
        self.num_prefill_tokens = self.num_prompt_tokens
        self.num_resumed_tokens = 0
        # The first position not to run.
        self.end_position = 0 if request.start_paused else self.max_computed_tokens

        # Written by the Scheduler: its progress.
        # Tokens count as computed once they are given to a step, and draft tokens once accepted.
        self.num_computed_tokens = 0
        # The positions at which to save a state checkpoint, each with whether it is a branch point.
        self.planned_checkpoints: dict[int, bool] = {}
        rope_offset = self.rope_offset(self.num_prompt_tokens)
        self.decode_chunk = SequenceChunk(
            tokens=[], start_position=0, slot=-1, pages=[], rope_offset=rope_offset
        )
        self.logit_row = 0  # the row of its latest step in which its next token is sampled
        self.last_num_accepted = 0  # draft tokens in its latest step
        self.last_num_rejected = 0
        self.cacheable = not request.return_prompt_logits  # turns False if its pages may hold NaN

        # Written by `build_sampling_metadata`: the settings that are the same in all its rows.
        self.row_settings: Sequence[float] = ()

        # Written by the ImageQueue.
        self.encoded_image: EncodedImage | None = None

        self._rng = random.Random(request.seed)
        self._uniforms: list[float] = []

    @property
    def has_ended(self) -> bool:
        return self.output.finished or self.output.cancelled

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def is_decoding(self) -> bool:
        return self.num_computed_tokens >= self.num_prefill_tokens

    @property
    def has_private_scope(self) -> bool:
        """Whether it shares pages only with the other answers to its prompt."""
        return self.scope != self.request.cache_scope

    @property
    def num_runnable_tokens(self) -> int:
        """How many more tokens may be computed, including those that are not sampled yet."""
        return self.end_position - self.num_computed_tokens

    @property
    def may_speculate(self) -> bool:
        return self.request.speculate and (self.thinking is None or self.thinking.allows_drafts)

    @property
    def current_image(self) -> PromptImage | None:
        """The image that the next token to compute belongs to."""
        for image in self.request.images:
            if image.start <= self.num_computed_tokens < image.end:
                return image
        return None

    @property
    def awaits_image(self) -> bool:
        """Whether the sequence has reached an image that is not encoded yet."""
        image = self.current_image
        if image is None:
            return False
        return self.encoded_image is None or self.encoded_image.image is not image

    def rope_offset(self, position: int) -> int:
        """With M-RoPE, an image advances RoPE by its longer side, not by its number of tokens."""
        offset = 0
        for image in self.request.images:
            if image.end <= position:
                offset += max(image.columns, image.rows) - image.columns * image.rows
        return offset

    def uniform(self, position: int) -> float:
        """Returns the random number that samples the token at `position`.

        It depends on the position alone, so a seed gives the same text however the steps were cut,
        and whichever draft tokens were rejected.
        """
        index = position - self.num_prompt_tokens
        while len(self._uniforms) <= index:
            self._uniforms.append(self._rng.random())
        return self._uniforms[index]
