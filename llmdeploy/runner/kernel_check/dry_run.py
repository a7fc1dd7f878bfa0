"""The Pallas operations, changed to log their tile settings and launches and to trace no kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.runner.kernel_check.call_summary import KernelLaunch
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.tiles import Tile


@dataclass(frozen=True)
class DryRunOps(MosaicOps):
    tiles_read: list[tuple[str, Tile]] = field(default_factory=list)
    launches: list[KernelLaunch] = field(default_factory=list)

    @classmethod
    def like(cls, ops: Any) -> DryRunOps:
        """Returns a dry run that has the settings of a `MosaicOps`."""
        threads = _DryRunThreads()
        fields = vars(ops) | {"threads": threads, "launches": threads.launches}
        return cls(**fields)

    def tile(self, key: str) -> Tile:
        tile = super().tile(key)
        self.tiles_read.append((key, tile))
        return tile


@dataclass(frozen=True)
class _DryRunThreads(Threads):
    """Logs each launch, and returns zeros in the place of the kernel's result."""

    launches: list[KernelLaunch] = field(default_factory=list)

    def kernel(self, body: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        grid = dict(zip(options["grid_names"], options["grid"], strict=True))

        def run(*operands: Any) -> Any:
            # Packed weights are the only int32 operands with three or more axes.
            matrices = (x for x in operands if x.dtype == jnp.int32 and len(x.shape) >= 3)
            launch = KernelLaunch(
                name=name,
                split_k=grid.get("split", 1),
                dependent_launch=self.dependent_launch,
                weight_words=sum(math.prod(matrix.shape) for matrix in matrices),
            )
            self.launches.append(launch)
            return jax.tree.map(jnp.zeros_like, options["out_type"])

        return run
