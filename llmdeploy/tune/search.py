"""Varies one tile setting at a time, and keeps what is both right and faster."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tomli_w
from jax.errors import JaxRuntimeError

from llmdeploy.engine.backend import open_devices
from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.planner.plan import Plan
from llmdeploy.progress import log
from llmdeploy.spec.loading import load_profile
from llmdeploy.spec.syntax import read_toml
from llmdeploy.storage import replacing
from llmdeploy.tune.trials import Call, Trial, calls_by_key
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.tiles import Tile, alternatives, look_up

TOLERANCE = 0.02  # relative to each token's result; float16 operands cost about 0.001
_WORTHWHILE = 0.98  # of the best time so far: a smaller gain is noise
_BYTES_PAST_L2, _MOST_COPIES, _RUNS = 192 << 20, 32, 7


def tune_plan(plan: Plan, out: Path, tokens: Sequence[int] | None) -> None:
    shapes = [shape for shape in plan.capacity.steps if not tokens or shape.tokens in tokens]
    if len(shapes) < len(set(tokens or ())):
        sizes = ", ".join(str(shape.tokens) for shape in plan.capacity.steps)
        raise InputError(f"--tokens: this plan's steps have the sizes {sizes}")
    if out.exists():
        load_profile(str(out))  # refuses to replace a file that is anything else
    open_devices(plan)
    kernels = plan.kernels
    ops = MosaicOps.for_card(kernels.target, kernels.processors, kernels.tiles)
    for key, calls in calls_by_key(plan, ops, shapes).items():
        save_tile(plan, out, key, best_tile(plan, ops, key, calls))


def best_tile(plan: Plan, ops: MosaicOps, key: str, calls: Counter[Call]) -> Tile:
    rng = np.random.default_rng(0)
    trials = [(call.trial(plan, rng), count) for call, count in calls.items()]

    def cost(tile: Tile) -> float:
        candidate = replace(ops, tuned=(*ops.tuned, (key, tile)))
        try:
            return sum(count * _checked_seconds(candidate, trial) for trial, count in trials)
        except (LlmdeployError, ValueError, JaxRuntimeError) as error:  # or it does not compile
            log.info("%s: rejected %s: %s", key, tile, str(error).splitlines()[0])
            return math.inf

    best = look_up(key, dict(ops.tuned))
    least = before = cost(best)
    for name, values in alternatives(key, best).items():
        for candidate in [replace(best, **{name: value}) for value in values]:
            if (seconds := cost(candidate)) < _WORTHWHILE * least:
                best, least = candidate, seconds
    if least == math.inf:
        raise LlmdeployError(f"{key}: no setting gives the reference's result on this card")
    log.info("%s: %.1f us a step, from %.1f, with %s", key, least * 1e6, before * 1e6, best)
    return best


def _checked_seconds(ops: MosaicOps, trial: Trial) -> float:
    """Times many calls in one graph, as a step makes them, on weights that are not in L2."""
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(trial.streamed))
    count = min(_MOST_COPIES, 1 + -(-_BYTES_PAST_L2 // nbytes))
    copies = [jax.tree.map(jnp.copy, trial.streamed) for _ in range(count)]
    call = jax.jit(trial.call, static_argnums=0)

    def chain(copies: list[Any], others: Any) -> tuple[jax.Array, list[Any]]:
        kept, result = [], jnp.zeros(())
        for streamed in copies:
            streamed, _ = jax.lax.optimization_barrier((streamed, result))  # one after another
            result, streamed = call(ops, streamed, *others)
            kept.append(streamed)
        return result, kept

    run, times = jax.jit(chain, donate_argnums=0, compiler_options=ops.compiler_options), []
    for _ in range(_RUNS):
        start = time.perf_counter()
        result, copies = jax.block_until_ready(run(copies, trial.others))
        times.append(time.perf_counter() - start)
    difference = np.asarray(result)[: len(trial.expected)] - trial.expected
    error = (np.linalg.norm(difference, axis=-1) / np.linalg.norm(trial.expected, axis=-1)).max()
    if not error <= TOLERANCE:
        raise LlmdeployError(f"it differs from the reference by {error:.2g}")
    return min(times) / count


def save_tile(plan: Plan, out: Path, key: str, tile: Tile) -> None:
    """Each winner is saved at once, so that an interrupted search keeps what it has found."""
    fresh: dict[str, Any] = plan.profile.as_data() | {"name": out.stem}
    data = read_toml(out).data if out.exists() else fresh
    data["tiles"] = data.get("tiles", {}) | {key: asdict(tile)}
    with replacing(out) as partial:
        partial.write_text(tomli_w.dumps(data), encoding="utf-8")
