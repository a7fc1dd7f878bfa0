"""The compiled second half of a step: logit adjustments, grammar masks, and then sampling.

It runs on the device that holds the logits. It is launched apart from the forward pass, so that the
host can compute the grammar masks in the meantime. To add a sampler, see docs/extending.md.
"""

from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from llmdeploy.arch.config import ModelConfig
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.sampling import sample
from llmdeploy.runner.sampling_metadata import (
    ALL_ALLOWED,
    MASK_WORD_BITS,
    LogitAdjustments,
    RowSettings,
    SamplingMetadata,
    empty_logit_adjustments,
    empty_settings,
    mask_words,
)
from llmdeploy.runner.sites import Sites

# The logit of a forbidden token is finite, so that only a fault of the model makes one infinite.
_MASKED_LOGIT = -1e30
# A token that is biased away still beats one that the grammar forbids.
_MIN_ADJUSTED_LOGIT = _MASKED_LOGIT / 2


class Sampler:
    def __init__(self, sites: Sites[ModelPlan], pool: Executor) -> None:
        """Starts compiling in `pool`, once for each number of rows that a step can have."""
        plan = sites.plan
        device = sites.devices(plan.head_site)[0]
        sharding = jax.sharding.make_single_device_sharding(device)
        compiler_options = sites.ops(plan.head_site).compiler_options
        row_counts = sorted({shape.logit_rows for shape in plan.capacity.steps})
        function = partial(_sample_step, plan.model, row_counts[-1], device.platform == "cpu")

        self._compiled: dict[int, Future[jax.stages.Compiled]] = {}
        # Inputs that change nothing stay on the device, so that most steps send only the settings.
        self._no_adjustments: dict[int, jax.Array] = {}
        self._no_masks: dict[int, jax.Array] = {}
        for num_rows in row_counts:
            logits = jax.ShapeDtypeStruct((num_rows, plan.model.vocab_size), jnp.float32)
            adjustments = empty_logit_adjustments(num_rows)
            masks = np.full((num_rows, mask_words(plan.model.vocab_size)), ALL_ALLOWED, np.int32)
            inputs: list[Any] = [logits, empty_settings(num_rows), adjustments, masks]
            specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs]
            lowered = jax.jit(function, compiler_options=compiler_options).lower(*specs)
            self._compiled[num_rows] = pool.submit(lowered.compile)
            self._no_adjustments[num_rows] = jax.device_put(adjustments, sharding)
            self._no_masks[num_rows] = jax.device_put(masks, sharding)

    @property
    def jobs(self) -> list[Future[jax.stages.Compiled]]:
        return list(self._compiled.values())

    def scratch_bytes(self) -> int:
        """The memory that XLA reports for the largest step, including the logits."""
        sizes: Any = self._compiled[max(self._compiled)].result().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.argument_size_in_bytes

    def __call__(self, logits: jax.Array, metadata: SamplingMetadata) -> jax.Array:
        """Returns a token for each row, padded to the rows of the largest step."""
        num_rows = len(logits)
        adjustments = metadata.logit_adjustments
        masks = metadata.grammar_masks
        return self._compiled[num_rows].result()(
            logits,
            metadata.settings,
            self._no_adjustments[num_rows] if adjustments is None else adjustments,
            self._no_masks[num_rows] if masks is None else masks,
        )


def _sample_step(
    model: ModelConfig,
    max_rows: int,
    row_by_row: bool,
    logits: jax.Array,
    settings: jax.Array,
    adjustments: jax.Array,
    masks: jax.Array,
) -> jax.Array:
    """A GPU samples all rows at once. A CPU goes `row_by_row`, and so can skip the padding."""
    inputs = logits, settings, adjustments, masks
    tokens = jnp.zeros(max_rows, jnp.int32)
    if not row_by_row:
        return tokens.at[: len(logits)].set(_sample_rows(model, *inputs))

    def sample_row(row: jax.Array, tokens: jax.Array) -> jax.Array:
        row_inputs = (array[row][None] for array in inputs)
        return tokens.at[row].set(_sample_rows(model, *row_inputs)[0])

    num_live_rows = RowSettings(*settings.T).is_live.sum().astype(jnp.int32)
    return lax.fori_loop(0, num_live_rows, sample_row, tokens)


def _sample_rows(
    model: ModelConfig,
    logits: jax.Array,
    settings_table: jax.Array,
    adjustments: jax.Array,
    masks: jax.Array,
) -> jax.Array:
    settings = RowSettings(*settings_table.T)
    adjusted = lax.cond(
        settings.has_logit_adjustments.any(),
        lambda: _adjust_logits(logits, LogitAdjustments(*adjustments.swapaxes(0, 1))),
        lambda: logits,
    )
    return sample(_mask_logits(model, adjusted, masks), settings)


def _adjust_logits(logits: jax.Array, adjustments: LogitAdjustments) -> jax.Array:
    num_rows, vocab_size = logits.shape
    # Padding points past the vocabulary, where the write is dropped.
    tokens = jnp.where(adjustments.tokens < 0, vocab_size, adjustments.tokens).astype(jnp.int32)
    targets = logits.at[jnp.arange(num_rows)[:, None], tokens]
    original = targets.get(mode="clip")
    penalties = adjustments.repeat_penalties
    penalized = jnp.where(original > 0, original / penalties, original * penalties)
    biased = jnp.maximum(penalized + adjustments.biases, _MIN_ADJUSTED_LOGIT)
    return targets.set(biased, mode="drop")


def _mask_logits(model: ModelConfig, logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Forbids the tokens that a row's grammar does not allow, and those the model suppresses."""
    unsuppressed = np.ones(MASK_WORD_BITS * masks.shape[1], bool)
    unsuppressed[list(model.suppressed_tokens)] = False
    masks &= np.packbits(unsuppressed, bitorder="little").view(np.int32)
    bit_values = (1 << np.arange(MASK_WORD_BITS, dtype=np.uint32)).view(np.int32)
    bits = (masks[..., None] & bit_values).reshape(len(masks), -1)
    return jnp.where(bits[:, : model.vocab_size] != 0, logits, _MASKED_LOGIT)
