"""The operations that a step or a projector calls, with the shapes of their arguments."""

from __future__ import annotations

import copyreg
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.layers.scope import AXIS
from llmdeploy.ops.interface import Ops, XlaOps
from llmdeploy.plans.plan import CPU, Kernels, ModelPlan, ProjectorPlan, StepShape
from llmdeploy.runner import batch
from llmdeploy.runner.image_encoder import projector_specs, traced_blocks
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.step import state_specs, step, weight_specs
from pallas_kernels.formats import FORMATS, Format
from pallas_kernels.fragments import Fragments, fragments
from pallas_kernels.lanes import Lanes, lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import KVCache

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_RECORDED = "recorded call "  # and its number: the name of an equation in the trace


@dataclass(frozen=True)
class Call:
    """A method of `Ops` and its arguments, in which every array is only a shape."""

    operation: str
    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, operation: str, arguments: Mapping[str, Any]) -> Call:
        leaves, tree = jax.tree.flatten(dict(arguments))
        shapes = (
            jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, _ARRAYS) else x for x in leaves
        )
        return cls(operation, tree, tuple(shapes))

    @property
    def arguments(self) -> dict[str, Any]:
        return self.tree.unflatten(self.leaves)

    def changed(self, **arguments: Any) -> Call:
        return Call.of(self.operation, self.arguments | arguments)

    def __call__(self, ops: Any, arrays: Sequence[Any]) -> Any:
        """`arrays` are as `arrays_in` gives them."""
        given = iter(arrays)
        leaves = [next(given) if isinstance(x, _ARRAYS) else x for x in self.leaves]
        return getattr(ops, self.operation)(**self.tree.unflatten(leaves))

    @property
    def input_name(self) -> str:
        """The argument that has a row for each token."""
        return next(name for name in ("x", "qkv", "rows") if name in self.arguments)

    @property
    def state_name(self) -> str | None:
        """The argument that the operation updates, and returns after its result."""
        return next((name for name in ("cache", "states") if name in self.arguments), None)

    @property
    def tokens(self) -> int:
        return self.arguments[self.input_name].shape[0]

    @property
    def matrices(self) -> list[Matrix]:
        leaves = jax.tree.leaves(self.arguments, is_matrix)
        return list(filter(is_matrix, leaves))

    def __str__(self) -> str:
        operands = [
            f"{m.format.name} {'x'.join(map(str, m.shape))}" + (" in host" if m.pinned else "")
            for m in self.matrices
        ]
        if cache := self.arguments.get("cache"):
            heads = self.arguments["heads"]
            operands.append(f"{heads.num_heads}/{heads.num_kv_heads} heads of {heads.head_dim}")
            operands.append(f"{cache.kind.name} cache")
            if heads.sliding_window:
                operands.append(f"window {heads.sliding_window}")
        elif heads := self.arguments.get("heads"):
            operands.append(f"{heads.num_v_heads} heads of {heads.head_dim}")
        tokens = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        return f"{self.operation}({', '.join(operands)}) for {tokens}"


def is_matrix(value: Any) -> bool:
    return isinstance(value, Matrix)


def arrays_in(arguments: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, _ARRAYS)]


def size_of(arguments: Any) -> int:
    """In bytes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays_in(arguments))


def step_calls(network: ModelPlan, shape: StepShape) -> list[Call]:
    """Those that GPUs run, in order. Where several share a layer, these are one GPU's."""
    calls: list[Call] = []

    @cache
    def ops(site: str) -> Any:
        return _Recorder(network.kernels_at(site), None if site == CPU else calls)

    capacity = network.capacity
    sizes = batch.packed_size(shape, capacity.pages_per_sequence), capacity.steps[-1].logit_rows
    inputs = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
    trace = jax.make_jaxpr(
        partial(step, network, ops, shape), axis_env=[(AXIS, network.model.tp_size)]
    )
    jaxpr = trace(weight_specs(network), state_specs(network), *inputs)
    return [calls[number] for number in _recorded_in(jaxpr)]


def projector_calls(projector: ProjectorPlan) -> list[Call]:
    """Of one chunk of patches, with each kind of layer once."""
    calls: list[Call] = []
    if projector.site != CPU:
        ops = cast(Ops, _Recorder(projector.kernels, calls))
        pages = KVCache(
            projector.cache_type, cast(Any, jax.ShapeDtypeStruct(*projector.cache_shape))
        )
        list(traced_blocks(projector, ops, projector_specs(projector), pages))
    return calls


class _Recorder:
    """Stands in for any operation that takes arrays, so a new one needs no change here."""

    def __init__(self, kernels: Kernels, calls: list[Call] | None) -> None:
        self._family = kernels.family
        self._ops: Any = ops_for(kernels)
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ops, name)
        return partial(self._record, name) if inspect.isroutine(member) else member

    def _record(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self._ops, name)
        call = Call.of(name, inspect.signature(method).bind(*args, **kwargs).arguments)
        if not arrays_in(call.leaves):
            return method(*args, **kwargs)
        types = _result_types(self._family, self._ops, call)

        def results() -> Any:
            return jax.tree.map(jnp.zeros_like, types)

        if self._calls is not None:
            # Layers that look alike are traced once, so only the trace tells how often it runs.
            results.__name__ = f"{_RECORDED}{len(self._calls)}"
            self._calls.append(call)
        return jax.jit(results)()


@cache
def _result_types(family: str, ops: Any, call: Call) -> Any:
    """Without tracing a Pallas kernel's body, or generating a CPU kernel's code."""
    if family == "pallas":
        from llmdeploy.runner.kernel_check.watching import WatchedOps

        ops = WatchedOps.like(ops)
    elif family == "cpu":
        ops = XlaOps()
    return jax.eval_shape(partial(call, ops), arrays_in(call.leaves))


def _recorded_in(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        name = str(equation.params.get("name"))
        if name.startswith(_RECORDED):
            yield int(name.removeprefix(_RECORDED))
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                yield from _recorded_in(inner)


def _format_named(name: str) -> Format:
    return FORMATS[name]


# Calls are sent to other processes, each of which has its own table of formats.
copyreg.pickle(Format, lambda fmt: (_format_named, (fmt.name,)))
copyreg.pickle(Fragments, lambda layout: (fragments, (layout.format,)))
copyreg.pickle(Lanes, lambda layout: (lanes, (layout.format,)))
