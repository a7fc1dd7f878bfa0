"""The Pallas operations with a record of their tile settings and launches, and no kernel bodies."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.runner.kernel_check.outline import Launch
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.tiles import Tile


@dataclass(frozen=True)
class WatchedOps(MosaicOps):
    tiles_read: list[tuple[str, Tile]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    @classmethod
    def like(cls, ops: Any) -> WatchedOps:
        threads = _Untraced()
        return cls(**vars(ops) | {"threads": threads, "launches": threads.launches})

    def tile(self, key: str) -> Tile:
        tile = super().tile(key)
        self.tiles_read.append((key, tile))
        return tile


@dataclass(frozen=True)
class _Untraced(Threads):
    launches: list[Launch] = field(default_factory=list)

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        grid = dict(zip(options["grid_names"], options["grid"], strict=True))

        def run(*operands: Any) -> Any:
            matrices = (x for x in operands if x.dtype == jnp.int32 and len(x.shape) >= 3)
            words = sum(math.prod(x.shape) for x in matrices)
            self.launches.append(Launch(name, grid.get("split", 1), self.dependent_launch, words))
            return jax.tree.map(jnp.zeros_like, options["out_type"])

        return run
