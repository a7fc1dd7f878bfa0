"""A step's batch inside the compiled program, from which blocks derive their metadata."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.operands import SequenceTable, running_total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceMetadata:
    """For blocks that keep their state by sequence, instead of in pages."""

    sequences: SequenceTable
    # int32 [sequences]: how many draft tokens of each sequence's previous step were accepted.
    num_accepted: jax.Array


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """The tokens of several sequences, one after another, then padding."""

    padded_tokens: int
    page_tables: jax.Array  # int32 [sequences, pages]
    # The length of a sequence's ring of pages, for the size of a sliding window.
    ring_pages: Callable[[int], int]
    may_hold_drafts: bool
    may_hold_images: bool
    bidirectional_images: bool
    context: int  # as planned
    weights: Mapping[str, Any]  # by their whole names, for those outside the layers

    # int32 [sequences]. `llmdeploy.runner.batch.SequenceChunk` says what each means.
    num_tokens: jax.Array
    start_position: jax.Array
    slot: jax.Array
    logit_rows: jax.Array
    num_draft_tokens: jax.Array
    num_accepted: jax.Array
    num_rejected: jax.Array
    rope_offset: jax.Array
    image_columns: jax.Array
    image_offset: jax.Array
    second_text_start: jax.Array

    def only_logit_rows(self, padded_rows: int) -> ForwardBatch:
        """The batch of just those tokens whose logits are wanted: the last of each sequence."""
        return replace(
            self,
            padded_tokens=padded_rows,
            num_tokens=self.logit_rows,
            start_position=self.start_position + self.num_tokens - self.logit_rows,
        )

    @cached_property
    def sequence_ends(self) -> jax.Array:
        return running_total(self.num_tokens)

    @cached_property
    def sequence_starts(self) -> jax.Array:
        return self.sequence_ends - self.num_tokens

    @cached_property
    def live(self) -> jax.Array:
        """int32 [1]: how many tokens are not padding."""
        return self.sequence_ends[-1:]

    @cached_property
    def sequence_of_token(self) -> jax.Array:
        has_ended = jnp.arange(self.padded_tokens)[:, None] >= self.sequence_ends[:-1]
        return has_ended.sum(1)

    @cached_property
    def positions(self) -> jax.Array:
        """Each token's position in its sequence."""
        offsets = self.start_position - self.sequence_starts
        return jnp.arange(self.padded_tokens) + offsets[self.sequence_of_token]

    @cached_property
    def sequence_metadata(self) -> SequenceMetadata:
        columns = [self.sequence_starts, self.num_tokens, self.start_position, self.slot]
        sequences = SequenceTable(
            live=jnp.stack([self.sequence_ends[-1], (self.num_tokens > 0).sum()]),
            table=jnp.stack(columns, 1),
            token_sequences=self.sequence_of_token,
            num_kept=self.num_tokens - self.num_draft_tokens if self.may_hold_drafts else None,
            num_rejected=self.num_rejected,
        )
        return SequenceMetadata(sequences, self.num_accepted)
