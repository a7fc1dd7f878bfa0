"""A packed batch inside the step, and the positions, pages and tiles that follow from it."""

from __future__ import annotations

from functools import cached_property

import jax
import jax.numpy as jnp

from llmdeploy.engine import batch
from llmdeploy.models.attention import rotation
from llmdeploy.models.delta_net import Sequences
from llmdeploy.models.description import DeltaNet, Mixer
from llmdeploy.ops.interface import Ops
from llmdeploy.planner.plan import Capacity, StepShape
from pallas_kernels.heads import PAGE, Heads
from pallas_kernels.operands import Positions, Runs, cut_into_tiles, running_total


class Inputs:
    def __init__(self, capacity: Capacity, shape: StepShape, packed: jax.Array) -> None:
        self._capacity, self._shape = capacity, shape
        self.tokens, self.rows, fields, self._pages = batch.split(packed, shape)
        self.fields = dict(zip(batch.FIELDS, fields.T, strict=True))
        self.count, self._position, self.slot = (
            self.fields[n] for n in ("count", "position", "slot")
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
        kept = self.count - self.fields["drafted"] if self._capacity.draft_tokens else None
        return Sequences(
            Runs(live, table, self.owner, kept), self.fields["accepted"], self.fields["rejected"]
        )

    def places(self, ops: Ops, mixer: Mixer, divisors: jax.Array | None) -> Positions | Sequences:
        shape, starts = self._shape, self.ends - self.count
        if isinstance(mixer, DeltaNet):
            return self.sequences
        heads = mixer.heads
        position = jnp.arange(shape.tokens) + (self._position - starts)[self.owner]
        pages = self._table(heads)
        slots = pages.at[self.owner, position // PAGE].get(mode="clip") * PAGE + position % PAGE
        size = ops.tile_tokens(heads, shape.tokens, shape.sequences)
        sequence, offset, count = cut_into_tiles(self.count, size, shape.tokens)
        tiles = [starts[sequence] + offset, count, self._position[sequence] + offset, sequence]
        live = jnp.stack([self.ends[-1], (count > 0).sum()])
        cos, sin = rotation(heads, mixer.rope, position, divisors)
        return Positions(live, jnp.stack(tiles, 1), pages, slots, cos, sin, size)

    def _table(self, heads: Heads) -> jax.Array:
        if not heads.window:
            return self._pages
        ring = self._capacity.ring_pages(heads)
        return self.slot[:, None] * ring + jnp.arange(self._pages.shape[1]) % ring
