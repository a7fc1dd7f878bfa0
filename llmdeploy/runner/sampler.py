"""The second half of a step: grammars, penalties and sampling, on the logits' own device.

It is launched apart from the forward pass, so that the host works out the masks meanwhile.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from llmdeploy.arch.config import ModelConfig
from llmdeploy.engine import sampling_metadata
from llmdeploy.engine.scheduler import Entry
from llmdeploy.runner.sampling import sample
from llmdeploy.runner.sites import Sites

_FORBIDDEN = -1e30  # finite, so that only a fault of the model makes a logit infinite


class Sampler:
    def __init__(self, sites: Sites, pool: Executor) -> None:
        network = sites.plan
        self._vocabulary, device = network.model.vocab_size, sites.devices(network.head_site)[0]
        place, options = (
            jax.sharding.make_single_device_sharding(device),
            sites.ops(network.head_site).compiler_options,
        )
        sizes = sorted({shape.logit_rows for shape in network.capacity.steps})
        function = partial(_draw, network.model, sizes[-1], device.platform == "cpu")
        self.compiled, self._plain = {}, {}
        for rows in sizes:
            shapes = (
                (rows, self._vocabulary),
                (rows, len(sampling_metadata.SETTINGS)),
                (rows, 3, sampling_metadata.NUDGES),
            )
            specs = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=place) for shape in shapes]
            specs.append(
                jax.ShapeDtypeStruct(
                    (rows, sampling_metadata.mask_words(self._vocabulary)),
                    jnp.int32,
                    sharding=place,
                )
            )
            self.compiled[rows] = pool.submit(
                jax.jit(function, compiler_options=options).lower(*specs).compile
            )
            # Nudges and masks that change nothing stay on the device, so most steps send none.
            self._plain[rows] = [
                jax.device_put(np.full(s.shape, -1, s.dtype), place) for s in specs[2:]
            ]

    @property
    def jobs(self) -> list[Future[jax.stages.Compiled]]:
        return list(self.compiled.values())

    def scratch(self) -> int:
        """XLA's own count, with the logits."""
        sizes: Any = self.compiled[max(self.compiled)].result().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.argument_size_in_bytes

    def masks(self, entries: Sequence[Entry], rows: int) -> np.ndarray | None:
        return sampling_metadata.masks(entries, rows, self._vocabulary)

    def __call__(
        self, logits: jax.Array, entries: Sequence[Entry], masks: np.ndarray | None
    ) -> jax.Array:
        """A token for each row, padded to the rows of the largest step."""
        rows = len(logits)
        given = zip(
            (sampling_metadata.nudges(entries, rows), masks), self._plain[rows], strict=True
        )
        optional = [plain if own is None else own for own, plain in given]
        return self.compiled[rows].result()(
            logits, sampling_metadata.settings(entries, rows), *optional
        )


def _draw(model: ModelConfig, size: int, row_by_row: bool, *arrays: jax.Array) -> jax.Array:
    drawn = jnp.zeros(size, jnp.int32)
    if not row_by_row:
        return drawn.at[: len(arrays[0])].set(_draw_rows(model, *arrays))

    def add_row(row: jax.Array, drawn: jax.Array) -> jax.Array:  # a CPU skips the padding
        return drawn.at[row].set(_draw_rows(model, *(x[row][None] for x in arrays))[0])

    return lax.fori_loop(0, arrays[1][:, 0].sum().astype(jnp.int32), add_row, drawn)


def _draw_rows(
    model: ModelConfig, logits: jax.Array, settings: jax.Array, nudges: jax.Array, masks: jax.Array
) -> jax.Array:
    _, nudged, top_k, *floats = settings.T

    def nudge() -> jax.Array:
        tokens, divisors, added = nudges.swapaxes(0, 1)
        at = (
            jnp.arange(len(logits))[:, None],
            jnp.where(tokens < 0, model.vocab_size, tokens).astype(jnp.int32),
        )
        old = logits.at[at].get(mode="clip")
        new = jnp.maximum(
            jnp.where(old > 0, old / divisors, old * divisors) + added, _FORBIDDEN / 2
        )
        return logits.at[at].set(new, mode="drop")

    logits = lax.cond(nudged.any(), nudge, lambda: logits)
    allowed = np.ones(32 * masks.shape[1], bool)
    allowed[list(model.suppressed_tokens)] = False
    masks &= np.packbits(allowed, bitorder="little").view(np.int32)
    bits = (masks[..., None] & (1 << np.arange(32, dtype=np.uint32)).view(np.int32)).reshape(
        len(masks), -1
    )
    logits = jnp.where(bits[:, : model.vocab_size] != 0, logits, _FORBIDDEN)
    return sample(logits, top_k.astype(jnp.int32), *floats)
