"""Records the operations that a traced function calls, without tracing any kernel."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from llmdeploy.ops.interface import Ops, XlaOps
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernels import ops_for
lazy from llmdeploy.runner.kernel_check.dry_run import DryRunOps  # it imports Mosaic

# A recorded call leaves an equation in the trace, named with this prefix and the call's index.
_MARKER = "recorded call "


class CallRecorder:
    def __init__(self) -> None:
        self.calls: list[OpCall] = []  # in the order in which they were traced

    def stand_in_ops(self, kernels: Kernels, record: bool = True) -> Ops:
        """Returns operations that give zeros of the shapes that those of `kernels` would give."""
        return cast(Ops, _StandInOps(kernels, self.calls if record else None))

    def calls_in(self, jaxpr: core.Jaxpr) -> list[OpCall]:
        """Returns each call as often as the trace runs it.

        Layers that look alike are traced once, so `calls` alone does not tell how often that is.
        """
        return [self.calls[index] for index in _marked_indices(jaxpr)]


class _StandInOps:
    """Stands in for any operation that takes arrays, so a new one needs no change here."""

    def __init__(self, kernels: Kernels, calls: list[OpCall] | None) -> None:
        self._family = kernels.family
        self._ops: Any = ops_for(kernels)
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ops, name)
        return partial(self._call, name) if inspect.isroutine(member) else member

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self._ops, name)
        call = OpCall.create(name, inspect.signature(method).bind(*args, **kwargs).arguments)
        if not call.array_specs:
            return method(*args, **kwargs)
        result_specs = _result_specs(self._family, self._ops, call)

        def zeros() -> Any:
            return jax.tree.map(jnp.zeros_like, result_specs)

        if self._calls is not None:
            zeros.__name__ = f"{_MARKER}{len(self._calls)}"
            self._calls.append(call)
        return jax.jit(zeros)()


@cache
def _result_specs(family: str, ops: Any, call: OpCall) -> Any:
    """Finds them without tracing a Pallas kernel's body, or generating a CPU kernel's code."""
    if family == "pallas":
        ops = DryRunOps.like(ops)
    elif family == "cpu":
        ops = XlaOps()
    return jax.eval_shape(partial(call, ops), call.array_specs)


def _marked_indices(jaxpr: core.Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        name = str(equation.params.get("name"))
        if name.startswith(_MARKER):
            yield int(name.removeprefix(_MARKER))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _marked_indices(inner)
