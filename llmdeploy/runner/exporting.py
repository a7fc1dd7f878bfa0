"""Lowers a function to StableHLO for a GPU, in a process that has none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner import jax_private
from pallas_kernels.gpu_sizes import shared_memory


def export_function(
    function: Callable[..., Any], inputs: Sequence[Any], platform: str
) -> jax.export.Exported:
    """Lowers function(*inputs) for `platform`, to a form that can be pickled."""
    # Only the same version of JAX reads the result, so it may use whatever that version has.
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    export = jax.export.export(
        jax.jit(function),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("ALL")],
    )
    return jax_private.without_vjp(export(*inputs))


@contextmanager
def lowering_for(kernels: Kernels) -> Iterator[None]:
    """Within the block, Pallas kernels are lowered for the card that `kernels` names."""
    if kernels.family != "pallas":
        yield
        return
    capability = divmod(int(kernels.target.removeprefix("sm_")), 10)
    with (
        jax_private.mosaic_lowering_for(capability, shared_memory(kernels.target)),
        jax_private.cached_ptx_version(),
    ):
        yield
