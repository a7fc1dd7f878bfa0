"""A packed batch inside the step, and the positions, pages and tiles that follow from it."""

from __future__ import annotations

from functools import cached_property

import jax
import jax.numpy as jnp

from llmdeploy.arch.config import DeltaNet, Mixer
from llmdeploy.layers.attention import rotation
from llmdeploy.layers.delta_net import Sequences
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import Capacity, StepShape
from llmdeploy.runner import batch
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, SequenceTable, cut_into_tiles, running_total


class Inputs:
    def __init__(self, capacity: Capacity, shape: StepShape, packed: jax.Array) -> None:
        self._capacity, self._shape = capacity, shape
        self.tokens, self.rows, fields, self._pages, self._embeddings = batch.unpack(packed, shape)
        self.fields = dict(zip(batch.CHUNK_FIELDS, fields.T, strict=True))
        self.count, self._position, self.slot = (
            self.fields[n] for n in ("num_tokens", "start_position", "slot")
        )
        self.ends = running_total(self.count)

    @cached_property
    def owner(self) -> jax.Array:
        """Each token's sequence."""
        passed = jnp.arange(self._shape.tokens)[:, None] >= self.ends[:-1]
        return passed.sum(1)

    @cached_property
    def sequences(self) -> Sequences:
        table = jnp.stack([self.ends - self.count, self.count, self._position, self.slot], 1)
        live = jnp.stack([self.ends[-1], (self.count > 0).sum()])
        kept = self.count - self.fields["num_draft_tokens"] if self._capacity.draft_tokens else None
        return Sequences(
            SequenceTable(live, table, self.owner, kept),
            self.fields["num_accepted"],
            self.fields["num_rejected"],
        )

    def places(
        self, ops: Ops, mixer: Mixer, divisors: jax.Array | None
    ) -> AttentionMetadata | Sequences:
        shape, starts = self._shape, self.ends - self.count
        if isinstance(mixer, DeltaNet):
            return self.sequences
        heads = mixer.heads
        position = jnp.arange(shape.tokens) + (self._position - starts)[self.owner]
        pages = self._table(heads)
        slots = (
            pages.at[self.owner, position // PAGE_SIZE].get(mode="clip") * PAGE_SIZE
            + position % PAGE_SIZE
        )
        size = ops.tile_tokens(heads, shape.tokens, shape.sequences)
        sequence, offset, count = cut_into_tiles(self.count, size, shape.tokens)
        tiles = [starts[sequence] + offset, count, self._position[sequence] + offset, sequence]
        live = jnp.stack([self.ends[-1], (count > 0).sum()])
        turned = self._on_three_axes(position) if mixer.rope.sections else position[:, None]
        cos, sin = rotation(heads, mixer.rope, turned, divisors)
        horizons = None
        if self._capacity.image_span and heads.sliding_window and shape.image_embed_dim:
            horizons = jnp.where(
                self.fields["image_columns"] > 0, self._position + self.count - 1, 0
            )
        return AttentionMetadata(
            live=live,
            tiles=jnp.stack(tiles, 1),
            pages=pages,
            slots=slots,
            cos=cos,
            sin=sin,
            tile_tokens=size,
            horizons=horizons,
            starts=self._position,
        )

    def with_images(self, embedded: jax.Array) -> jax.Array:
        if not self._shape.image_embed_dim:
            return embedded
        rows = jax.lax.bitcast_convert_type(self._embeddings, jnp.float32)
        return jnp.where(self.fields["image_columns"][self.owner, None] > 0, rows, embedded)

    def _on_three_axes(self, position: jax.Array) -> jax.Array:
        """An image is one moment, in which its tokens differ by row and by column."""
        shift, columns, within = (
            self.fields[n][self.owner] for n in ("rope_offset", "image_columns", "image_offset")
        )
        if not self._shape.image_embed_dim:
            return (position + shift)[:, None]
        index = jnp.where(columns > 0, position - self._position[self.owner] + within, 0)
        row, column = jnp.divmod(index, jnp.maximum(columns, 1))
        return (position + shift - index)[:, None] + jnp.stack([0 * row, row, column], 1)

    def _table(self, heads: Heads) -> jax.Array:
        if not heads.sliding_window:
            return self._pages
        ring = self._capacity.ring_pages(heads)
        return self.slot[:, None] * ring + jnp.arange(self._pages.shape[1]) % ring
