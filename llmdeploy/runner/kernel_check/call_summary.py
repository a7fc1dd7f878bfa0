"""Finds which tile settings a call reads, and which Pallas kernels it launches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernels import ops_for
from pallas_kernels.tiles import Tile
lazy from llmdeploy.runner.kernel_check.dry_run import DryRunOps  # it imports Mosaic


@dataclass(frozen=True)
class KernelLaunch:
    """Two launches are equal if they run the same code, whatever rows and tokens they cover."""

    name: str
    split_k: int  # how many thread blocks share one sum
    dependent_launch: bool
    weight_words: int = field(compare=False)  # the size of its matrices, in int32


@dataclass(frozen=True)
class CallSummary:
    """It is empty for any kernel family but Pallas."""

    tiles: tuple[tuple[str, Tile], ...] = ()  # each with its key, in the order of reading
    launches: tuple[KernelLaunch, ...] = ()

    @property
    def tile_keys(self) -> list[str]:
        return list(dict(self.tiles))

    @property
    def kernel_names(self) -> str:
        return " + ".join(launch.name for launch in self.launches) or "XLA"


def summarize(kernels: Kernels, call: OpCall) -> CallSummary:
    ops: Any = ops_for(kernels)
    return _dry_run(ops, call) if kernels.family == "pallas" else CallSummary()


def with_tiles(kernels: Kernels, tiles: Mapping[str, Tile]) -> Kernels:
    """Returns `kernels` with the settings of those keys replaced."""
    return kernels.model_copy(update={"tiles": {**kernels.tiles, **tiles}})


@cache
def _dry_run(ops: Any, call: OpCall) -> CallSummary:
    dry_run = DryRunOps.like(ops)
    jax.eval_shape(partial(call, dry_run), call.array_specs)
    return CallSummary(tuple(dry_run.tiles_read), tuple(dry_run.launches))
