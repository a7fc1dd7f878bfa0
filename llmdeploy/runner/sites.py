"""The devices and kernels behind a Plan's sites."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.layers.scope import AXIS
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import ALL_GPUS, CPU, ModelPlan, cards_of
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.stages import Schedule, Staged
from llmdeploy.runner.staging import cut_into_stages

_ARRAYS = (jax.Array, np.ndarray)


@dataclass(frozen=True)
class Devices:
    """They may be ones that this machine lacks, if they are only compiled for."""

    cpu: jax.Device
    gpus: Sequence[jax.Device] = ()  # of all hosts


@dataclass(frozen=True)
class SiteOps:
    """Makes each operation one equation of the trace.

    Staging then never cuts through one, and equal calls in different kinds of layer are traced
    and lowered once.
    """

    site: str
    ops: Ops

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.ops, name)
        return partial(_call_jitted, self.ops, name) if inspect.isroutine(member) else member


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Packed:
    """Any pytree, such that `jit` traces its arrays and takes every other leaf as static."""

    arrays: list[Any]
    tree: Any = field(metadata={"static": True})
    others: tuple[Any, ...] = field(metadata={"static": True})  # None in each array's place

    @classmethod
    def of(cls, value: Any) -> _Packed:
        leaves, tree = jax.tree.flatten(value)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        return cls(arrays, tree, others)

    def unpacked(self) -> Any:
        arrays = iter(self.arrays)
        return self.tree.unflatten([next(arrays) if x is None else x for x in self.others])


def _call_jitted(ops: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    packed = _Packed.of((args, kwargs))
    if not packed.arrays:
        return getattr(ops, name)(*args, **kwargs)
    return _jitted(ops, name)(packed).unpacked()


@cache
def _jitted(ops: Ops, name: str) -> Callable[[_Packed], _Packed]:
    """Equal `ops` share it, which their bound methods would not."""

    def call(packed: _Packed) -> _Packed:
        args, kwargs = packed.unpacked()
        return _Packed.of(getattr(ops, name)(*args, **kwargs))

    call.__name__ = name
    return jax.jit(call)


class Sites:
    def __init__(self, network: ModelPlan, devices: Devices) -> None:
        self.plan, self.all_devices = network, devices

    def ops(self, site: str) -> Ops:
        ops = ops_for(self.plan.kernels_at(site))
        if self.plan.kernels.on_gpu or len(self.plan.sites) > 1:
            return cast(Ops, SiteOps(site, ops))
        return ops

    def devices(self, site: str) -> list[jax.Device]:
        if site == CPU:
            return [self.all_devices.cpu]
        return [self.all_devices.gpus[n] for n in cards_of(site, self.plan.profile)]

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

    def trace(self, function: Callable[..., Any], *arguments: Any, start: str) -> Schedule:
        """See `cut_into_stages`. On all GPUs together, each runs `function` on its own share."""
        if ALL_GPUS in (start, *self.plan.sites):
            shared, whole = jax.P(AXIS), jax.P()
            function = jax.shard_map(
                function,
                mesh=cast(jax.NamedSharding, self.sharding(ALL_GPUS)).mesh,
                in_specs=(shared, shared, *[whole] * (len(arguments) - 2)),
                out_specs=(whole, shared),
                check_vma=False,
            )
        return cut_into_stages(function, arguments, self.sharding(start))

    def staged(self, schedule: Schedule) -> Staged:
        sites = {*self.plan.sites, *self.plan.layer_sites}
        return Staged(schedule, {self.sharding(s): self.ops(s).compiler_options for s in sites})
