"""Compiles and runs the copies of `cache_copy.py`."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import flat_state_specs, placed_state_specs
from llmdeploy.runner.cache_copy import CacheCopy, CopyKind
from llmdeploy.runner.host_cache import HostCache
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.staged_function import StagedFunction
from llmdeploy.runner.state_checkpoints import restore_checkpoint, save_checkpoint


class CacheCopier:
    def __init__(self, sites: Sites[ModelPlan], pool: Executor) -> None:
        """Starts compiling in `pool`."""
        plan = sites.plan
        state = jax.tree.leaves(placed_state_specs(sites))
        self.functions: list[StagedFunction] = []

        def compiled(function: Callable[..., Any], *input_sizes: int) -> StagedFunction:
            inputs = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in input_sizes]
            start = plan.layer_sites[0]
            schedule = sites.trace(partial(function, plan), (), state, *inputs, start=start)
            self.functions.append(sites.prepare(schedule))
            self.functions[-1].compile(pool)
            return self.functions[-1]

        self._copy_page = compiled(_copy_page, 2)
        if plan.checkpoint_pages:
            self._save_checkpoint = compiled(save_checkpoint, 2, plan.checkpoint_pages)
            self._restore_checkpoint = compiled(restore_checkpoint, 2, plan.checkpoint_pages)
        self.host_cache = HostCache(sites, pool) if plan.capacity.host_cache_pages else None
        if self.host_cache:
            self.functions += self.host_cache.functions

    def run(self, state: list[Any], copy: CacheCopy) -> None:
        """Replaces the arrays that it changes in `state`."""
        kind, sources, targets, position = copy
        integers = partial(np.array, dtype=np.int32)
        if kind == CopyKind.PAGE:
            self._copy_page([], state, integers([*sources, *targets]))
        elif kind == CopyKind.SAVE_CHECKPOINT:
            self._save_checkpoint([], state, integers([*sources, position]), integers(targets))
        elif kind == CopyKind.RESTORE_CHECKPOINT:
            self._restore_checkpoint([], state, integers([*targets, position]), integers(sources))
        else:
            assert self.host_cache
            transfer = self.host_cache.store if kind == CopyKind.TO_HOST else self.host_cache.load
            transfer(state, sources, targets)


def _copy_page(
    plan: ModelPlan, no_weights: Any, state: list[jax.Array], source_and_target: jax.Array
) -> tuple[tuple[()], list[jax.Array]]:
    source, target = source_and_target
    return (), [
        lax.dynamic_update_index_in_dim(array, array[source], target, 0) if spec.in_pool else array
        for spec, array in zip(flat_state_specs(plan), state, strict=True)
    ]
