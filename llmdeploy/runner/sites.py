"""Maps a Plan's sites to JAX's devices and shardings, and to the kernels that run there.

A site is where a part of the model is computed: the CPU, one GPU, or all GPUs in tensor parallel.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Final, cast

import jax
import numpy as np
from jax.sharding import Sharding

from llmdeploy.layers.tensor_parallel import TP_AXIS
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.model_plan import PlacedModel
from llmdeploy.plans.sites import ALL_GPUS, CPU, cards_of
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.split_tree import SplitTree
from llmdeploy.runner.staged_function import Schedule, StagedFunction
from llmdeploy.runner.staging import cut_into_stages


@dataclass(frozen=True)
class Devices:
    """The devices of a plan. If steps are only compiled for them, they need not be present."""

    cpu: jax.Device
    gpus: Sequence[jax.Device] = ()  # those of every host


@dataclass(frozen=True)
class SiteOps:
    """Wraps each operation of `ops` in `jit`, which makes it one equation of the trace.

    The trace is then never cut into stages inside an operation, and equal calls in different
    kinds of layer are traced and lowered once.
    """

    site: str
    ops: Ops

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.ops, name)
        return partial(_call_jitted, self.ops, name) if inspect.isroutine(member) else member


def _call_jitted(ops: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    arguments = SplitTree.split((args, kwargs))
    if not arguments.arrays:
        return getattr(ops, name)(*args, **kwargs)
    return _jitted_operation(ops, name)(arguments).join()


@cache
def _jitted_operation(ops: Ops, name: str) -> Callable[[SplitTree], SplitTree]:
    """Equal `ops` share the result, and so its traces. Their bound methods would not be equal."""

    def call(arguments: SplitTree) -> SplitTree:
        args, kwargs = arguments.join()
        return SplitTree.split(getattr(ops, name)(*args, **kwargs))

    call.__name__ = name
    return jax.jit(call)


class Sites[PlanT: PlacedModel]:
    """The sites of one model, on the given devices."""

    def __init__(self, plan: PlanT, devices: Devices) -> None:
        self.plan: Final = plan
        self.all_devices = devices

    def ops(self, site: str) -> Ops:
        ops = ops_for(self.plan.kernels_at(site))
        if self.plan.kernels.on_gpu or len(self.plan.sites) > 1:
            return cast(Ops, SiteOps(site, ops))
        return ops

    def devices(self, site: str) -> list[jax.Device]:
        if site == CPU:
            return [self.all_devices.cpu]
        return [self.all_devices.gpus[index] for index in cards_of(site, self.plan.profile)]

    def sharding(self, site: str, pinned: bool = False) -> Sharding:
        """A `pinned` array stays in host memory, where the site's GPUs read it over the link."""
        devices = self.devices(site)
        memory_kind = "pinned_host" if pinned else "device"
        if site != ALL_GPUS:
            return jax.sharding.make_single_device_sharding(devices[0], memory_kind=memory_kind)
        mesh = jax.sharding.Mesh(np.array(devices), TP_AXIS)
        return jax.NamedSharding(mesh, jax.P(TP_AXIS), memory_kind=memory_kind)

    def global_specs(self, specs: Any, site: str, pinned: bool = False) -> Any:
        """Turns the specs of one device's shards into those of the site's global arrays.

        The shards of several devices are concatenated along the first axis.
        """
        num_shards = len(self.devices(site))
        sharding = self.sharding(site, pinned)

        def global_spec(shard: Any) -> jax.ShapeDtypeStruct:
            shape = (num_shards * shard.shape[0], *shard.shape[1:])
            return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding)

        return jax.tree.map(global_spec, specs)

    def assemble_shards(
        self, spec: jax.ShapeDtypeStruct, share: Callable[[int, Sharding], jax.Array]
    ) -> Any:
        """Builds the global array of `spec`, or None if its one device is another host's.

        It calls share(index, sharding) to make the shard of each device of this process.
        """
        sharding = spec.sharding
        if isinstance(sharding, jax.NamedSharding):
            devices = list(sharding.mesh.devices)
        else:
            devices = list(sharding.device_set)
        shards = []
        for index, device in enumerate(devices):
            if device in sharding.addressable_devices:
                shard_sharding = jax.sharding.make_single_device_sharding(
                    device, memory_kind=sharding.memory_kind
                )
                shards.append(share(index, shard_sharding))
        if len(devices) == 1:
            return shards[0] if shards else None
        return jax.make_array_from_single_device_arrays(spec.shape, sharding, shards)

    def trace(self, function: Callable[..., Any], *arguments: Any, start: str) -> Schedule:
        """Traces function(weights, state, *inputs) -> (result, state), which begins at `start`.

        In tensor parallel, each GPU runs `function` on its own shards of the weights and the
        state, and the inputs and the result are replicated.
        """
        if ALL_GPUS in (start, *self.plan.sites):
            sharded = jax.P(TP_AXIS)
            replicated = jax.P()
            input_specs = [replicated for _ in arguments[2:]]
            function = jax.shard_map(
                function,
                mesh=cast(jax.NamedSharding, self.sharding(ALL_GPUS)).mesh,
                in_specs=(sharded, sharded, *input_specs),
                out_specs=(replicated, sharded),
                check_vma=False,
            )
        return cut_into_stages(function, arguments, self.sharding(start))

    def prepare(self, schedule: Schedule) -> StagedFunction:
        """Prepares a schedule to be compiled, each stage with its own site's compiler options."""
        sites = {*self.plan.sites, *self.plan.layer_sites}
        options = {self.sharding(site): self.ops(site).compiler_options for site in sites}
        return StagedFunction(schedule, options)
