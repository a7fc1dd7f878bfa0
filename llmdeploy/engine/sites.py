"""The devices and kernels behind a Plan's sites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.engine.staging import Staged
from llmdeploy.models.scope import AXIS
from llmdeploy.ops.interface import Ops, select
from llmdeploy.planner.plan import ALL_GPUS, CPU, Network, cards_of


@dataclass(frozen=True)
class Devices:
    """They may be ones that this machine lacks, if they are only compiled for."""

    cpu: jax.Device
    gpus: Sequence[jax.Device] = ()  # of all hosts


@dataclass(frozen=True)
class SiteOps:
    """Each operation is one equation of the trace, so that staging never cuts through one."""

    site: str
    ops: Ops

    def __getattr__(self, name: str) -> Any:
        statics = {
            "take_rows": (),
            "project": ("gate",),
            "project_heads": (),
            "feed_forward": (),
            "mix_experts": (),
            "attend": ("heads",),
            "convolve": ("heads", "epsilon"),
            "delta_rule": ("heads",),
        }
        method = getattr(self.ops, name)
        return _jitted(method, statics[name]) if name in statics else method


_jitted = cache(lambda method, statics: jax.jit(method, static_argnames=statics))


class Sites:
    def __init__(self, network: Network, devices: Devices) -> None:
        self.network, self._devices = network, devices

    def ops(self, site: str) -> Ops:
        ops = select(self.network.kernels_at(site))
        return cast(Ops, SiteOps(site, ops)) if len(self.network.sites) > 1 else ops

    def devices(self, site: str) -> list[jax.Device]:
        if site == CPU:
            return [self._devices.cpu]
        return [self._devices.gpus[n] for n in cards_of(site, self.network.profile)]

    def sharding(self, site: str, pinned: bool = False) -> Sharding:
        devices, kind = self.devices(site), "pinned_host" if pinned else "device"
        if site != ALL_GPUS:
            return jax.sharding.make_single_device_sharding(devices[0], memory_kind=kind)
        return jax.NamedSharding(
            jax.sharding.Mesh(np.array(devices), AXIS), jax.P(AXIS), memory_kind=kind
        )

    def placed(self, specs: Any, site: str, pinned: bool = False) -> Any:
        """One device's arrays as the site's: several shares are joined on the first axis."""
        count, sharding = len(self.devices(site)), self.sharding(site, pinned)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (count * x.shape[0], *x.shape[1:]), x.dtype, sharding=sharding
            ),
            specs,
        )

    def assembled(
        self, spec: jax.ShapeDtypeStruct, share: Callable[[int, Sharding], jax.Array]
    ) -> Any:
        """An array of `placed`, from share(number, place) for each device of this process."""
        whole, shares = spec.sharding, []
        devices = whole.mesh.devices if isinstance(whole, jax.NamedSharding) else whole.device_set
        for number, device in enumerate(devices):
            if device in whole.addressable_devices:
                place = jax.sharding.make_single_device_sharding(
                    device, memory_kind=whole.memory_kind
                )
                shares.append(share(number, place))
        if len(devices) == 1:
            return shares[0] if shares else None
        return jax.make_array_from_single_device_arrays(spec.shape, whole, shares)

    def stage(self, function: Callable[..., Any], *arguments: Any, start: str) -> Staged:
        """See `Staged`. On all GPUs together, each runs `function` on its own share."""
        sites = dict.fromkeys([start, *self.network.sites])
        if ALL_GPUS in sites:
            shared, whole = jax.P(AXIS), jax.P()
            function = jax.shard_map(
                function,
                mesh=cast(jax.NamedSharding, self.sharding(ALL_GPUS)).mesh,
                in_specs=(shared, shared, *[whole] * (len(arguments) - 2)),
                out_specs=(whole, shared),
                check_vma=False,
            )
        return Staged(
            function, arguments, {self.sharding(s): self.ops(s).compiler_options for s in sites}
        )
