"""Which tile settings a call reads and which kernels it launches, without tracing their bodies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax

from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.kernel_check.calls import Call, arrays_in
from llmdeploy.runner.kernels import ops_for
from pallas_kernels.tiles import Tile


@dataclass(frozen=True)
class Launch:
    """Two are equal if they run the same code, however many rows and tokens their grids cover."""

    name: str
    splits: int  # blocks that share one sum
    dependent: bool
    weight_words: int = field(compare=False)


@dataclass(frozen=True)
class Outline:
    tiles: tuple[tuple[str, Tile], ...] = ()  # by key, in the order in which they are read
    launches: tuple[Launch, ...] = ()

    @property
    def keys(self) -> list[str]:
        return list(dict(self.tiles))

    @property
    def kernel_names(self) -> str:
        return " + ".join(launch.name for launch in self.launches) or "XLA"


def outline(kernels: Kernels, call: Call) -> Outline:
    ops: Any = ops_for(kernels)
    return _outline(ops, call) if kernels.family == "pallas" else Outline()


def with_tiles(kernels: Kernels, tiles: Mapping[str, Tile]) -> Kernels:
    return kernels.model_copy(update={"tiles": {**kernels.tiles, **tiles}})


@cache
def _outline(ops: Any, call: Call) -> Outline:
    from llmdeploy.runner.kernel_check.watching import (
        WatchedOps,  # other families do without Mosaic
    )

    watched = WatchedOps.like(ops)
    jax.eval_shape(partial(call, watched), arrays_in(call.leaves))
    return Outline(tuple(watched.tiles_read), tuple(watched.launches))
