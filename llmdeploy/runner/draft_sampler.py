"""Picks draft tokens from a drafter's logits: the likeliest token, and how likely it is."""

from concurrent.futures import Executor, Future

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.runner.model_runner import ModelRunner

_CONFIDENCE_LEVELS = 5


class DraftSampler:
    def __init__(self, runner: ModelRunner, pool: Executor, *, mtp: bool) -> None:
        """Starts compiling in `pool`, for the runner's MTP steps or else for its ordinary ones."""
        sites, plan = runner.sites, runner.plan
        sharding = jax.sharding.make_single_device_sharding(sites.devices(plan.head_site)[0])
        compiler_options = sites.ops(plan.head_site).compiler_options
        jitted = jax.jit(_argmax_with_confidence, compiler_options=compiler_options)
        self._compiled: dict[int, Future[jax.stages.Compiled]] = {}
        for num_rows in {shape.logit_rows for shape in runner.steps if shape.mtp == mtp}:
            shape = (num_rows, plan.model.vocab_size)
            logits = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
            self._compiled[num_rows] = pool.submit(jitted.lower(logits).compile)

    @property
    def jobs(self) -> list[Future[jax.stages.Compiled]]:
        return list(self._compiled.values())

    def __call__(self, logits: jax.Array) -> list[list[int]]:
        """Waits for the logits, and returns [token, confidence] for each row.

        The confidence is the token's probability in fifths, from 0 to 4.
        """
        return np.asarray(self._compiled[len(logits)].result()(logits)).tolist()


def _argmax_with_confidence(logits: jax.Array) -> jax.Array:
    max_logit = logits.max(1, keepdims=True)
    token = jnp.where(logits == max_logit, jnp.arange(logits.shape[1]), 0).max(1)
    level = jnp.nan_to_num(_CONFIDENCE_LEVELS / jnp.exp(logits - max_logit).sum(1))
    confidence = jnp.clip(level, 0, _CONFIDENCE_LEVELS - 1).astype(jnp.int32)
    return jnp.stack([token, confidence], 1)
