"""Makes small versions of a call that run the same code, with fewer rows, experts and pages.

The types, the columns, the head sizes and the number of tokens stay, because they shape a kernel's
loops.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.call_summary import KernelLaunch, summarize, with_tiles
from llmdeploy.runner.kernel_check.op_call import OpCall, total_bytes
from llmdeploy.runner.kernel_check.synthetic_batch import SyntheticBatch
from pallas_kernels.gemm.sizes import DEQUANTIZED_AT_ONCE, MAX_FUSED_TOKENS
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from pallas_kernels.router import Router
from pallas_kernels.routing import Routing

_BLOCK_ROWS = 128  # the most rows of weights that one thread block takes
_MIN_COLUMNS = 64
_SMALL_NUM_EXPERTS = 3
_SMALL_TOP_K = 2
# The indexer's. The longest checked sequence has more keys, and a near tie is a small part of it.
_CHECKED_TOP_K = 768
_MAX_WHOLE_MLP_BYTES = 128 << 20  # half of what a plan leaves unused in the GPU's pool

# These select among the matmuls that a call launches.
_ALL_MATMULS = slice(None)
_FIRST_MATMUL = slice(0, 1)
_LAST_MATMUL = slice(-1, None)


def small_versions(kernels: Kernels, call: OpCall) -> list[tuple[Kernels, OpCall]]:
    """Returns each small call with the settings under which it takes the real call's route."""
    if "top_k" in call.arguments:
        call = call.with_arguments(top_k=_CHECKED_TOP_K)
    if call.state_name:
        return [(kernels, with_state_for(call, SyntheticBatch.for_check(call)))]

    routing_versions = []
    reduced = call
    if "experts" in call.arguments and call.matrices[0].shape[0] > _SMALL_NUM_EXPERTS:
        # One version checks the routing among all experts, with narrow matrices. The others check
        # the matmuls at their real sizes, with few experts.
        columns = _min_columns(call)
        narrow = _resize_mlp(
            call, input_size=columns, intermediate_size=columns, output_size=_BLOCK_ROWS
        )
        routing_versions.append((_with_same_tiles(kernels, real=call, small=narrow), narrow))
        reduced = _with_few_experts(call)

    if _mlp_argument(call) and total_bytes(reduced.matrices) > _MAX_WHOLE_MLP_BYTES:
        # One matmul's rows are the other's columns, so each is checked beside a small partner.
        matmul_versions = [
            _smallest_match(kernels, call, partial(_keep_gate_and_up, reduced), _FIRST_MATMUL),
            _smallest_match(kernels, call, partial(_keep_down, reduced), _LAST_MATMUL),
        ]
    else:
        matmul_versions = [
            _smallest_match(kernels, call, partial(_with_rows, reduced), _ALL_MATMULS)
        ]
    return matmul_versions + routing_versions


def with_state_for(call: OpCall, batch: SyntheticBatch) -> OpCall:
    """Returns the call with only as many pages, or recurrent states, as the batch uses."""
    name = call.state_name
    if not name:
        return call
    count = sum(batch.page_counts) if name == "cache" else batch.num_sequences
    state = jax.tree.map(lambda x: _with_shape(x, count, *x.shape[1:]), call.arguments[name])
    return call.with_arguments(**{name: state})


def _smallest_match(
    kernels: Kernels, real: OpCall, shrink_to_rows: Callable[[int], OpCall], matmuls: slice
) -> tuple[Kernels, OpCall]:
    """Finds the fewest rows with which the chosen matmuls are launched as the real ones are.

    Fewer rows would get a larger split-K, so the settings also pretend that the GPU has fewer
    multiprocessors.
    """

    def matmul_launches(settings: Kernels, call: OpCall) -> list[KernelLaunch]:
        launches = summarize(settings, call).launches
        return [launch for launch in launches if launch.weight_words][matmuls]

    real_launches = matmul_launches(kernels, real)
    real_names = [launch.name for launch in real_launches]
    if "dequantize" not in real_names:
        # The real matrix may only be too large for the GEMM route, which a small one would take.
        kernels = kernels.model_copy(update={"dequantized_bytes": 0})
    real_rows = max((matrix.rows for matrix in real.matrices), default=0)
    rows = _min_rows(kernels, real)
    while True:
        small = shrink_to_rows(rows)
        settings = _with_same_tiles(kernels, real=real, small=small)
        if [launch.name for launch in matmul_launches(settings, small)] == real_names:
            for processors in _processor_counts(kernels.processors):
                scaled = settings.model_copy(update={"processors": processors})
                if matmul_launches(scaled, small) == real_launches:
                    return scaled, small
        if rows >= real_rows:
            return settings, small
        rows *= 2


def _min_rows(kernels: Kernels, call: OpCall) -> int:
    """The gemm kernels dequantize a large matrix in several pieces, and so must the check."""
    if (
        kernels.family == "gemm"
        and call.operation == "project"
        and call.num_tokens > MAX_FUSED_TOKENS
    ):
        matrix = call.matrices[0]
        if len(matrix.shape) == 2 and matrix.rows * matrix.columns > DEQUANTIZED_AT_ONCE:
            return DEQUANTIZED_AT_ONCE // matrix.columns + _BLOCK_ROWS
    return _BLOCK_ROWS


def _min_columns(call: OpCall) -> int:
    return max(_MIN_COLUMNS, *(matrix.format.block for matrix in call.matrices))


def _processor_counts(limit: int) -> list[int]:
    """Returns counts from 1 to `limit`, each about a fifth larger than the one before."""
    return sorted({min(round(1.2**power), limit) for power in range(48)})


def _with_same_tiles(kernels: Kernels, *, real: OpCall, small: OpCall) -> Kernels:
    """Gives the small call the real one's tile settings.

    With fewer experts, each gets more tokens, and so the small call looks up other keys.
    """
    pairs = zip(summarize(kernels, small).tiles, summarize(kernels, real).tiles, strict=False)
    return with_tiles(kernels, {small_key: real_tile for (small_key, _), (_, real_tile) in pairs})


def _reduced_rows(matrix: Matrix, rows: int) -> int:
    """Returns about `rows`. If the matrix ends in a partial block, so does the result."""
    return min(matrix.rows, rows + matrix.rows % _BLOCK_ROWS)


def _with_rows(call: OpCall, rows: int) -> OpCall:
    """Cuts the matrices that make the call's result to about that many rows."""
    arguments = call.arguments
    if matrix := arguments.get("matrix"):
        shape = (_reduced_rows(matrix, rows), matrix.columns)
        return call.with_arguments(matrix=_resize_matrix(matrix, shape))
    if _mlp_argument(call):
        return _resize_mlp(call, output_size=_reduced_rows(call.matrices[-1], rows))
    if "linears" not in arguments:
        return call

    linears = [
        _resize_linear(linear, rows=_reduced_rows(linear.matrix, rows))
        for linear in arguments["linears"]
    ]
    if arguments.get("routes") is not None:
        top_k = arguments["routes"].shape[1]
        num_experts = min(linears[0].matrix.shape[0], top_k + 1)
        linears = [_resize_linear(linear, num_experts=num_experts) for linear in linears]
    # A gate multiplies the results of its two matrices. Otherwise they are concatenated.
    sizes = [linear.matrix.rows for linear in linears]
    output_size = sizes[0] if arguments.get("gate") else sum(sizes)
    return _resize_residual(call.with_arguments(linears=linears), output_size)


def _with_few_experts(call: OpCall) -> OpCall:
    mlp = call.arguments["experts"]
    linears = {
        name: _resize_linear(getattr(mlp, name), num_experts=_SMALL_NUM_EXPERTS)
        for name in ("gate", "up", "down")
        if getattr(mlp, name)
    }
    routing = call.arguments["routing"]
    router = Router(top_k=min(routing.router.top_k, _SMALL_TOP_K))
    scores = _with_shape(routing.scores, call.num_tokens, _SMALL_NUM_EXPERTS)
    return call.with_arguments(experts=replace(mlp, **linears), routing=Routing(router, scores))


def _keep_gate_and_up(call: OpCall, rows: int) -> OpCall:
    """Shrinks an MLP so that its gate and up projections keep their real columns."""
    intermediate_size = _reduced_rows(call.matrices[0], max(rows, _min_columns(call)))
    return _resize_mlp(call, intermediate_size=intermediate_size, output_size=_BLOCK_ROWS)


def _keep_down(call: OpCall, rows: int) -> OpCall:
    """Shrinks an MLP so that its down projection keeps its real columns."""
    output_size = _reduced_rows(call.matrices[-1], rows)
    return _resize_mlp(call, input_size=_min_columns(call), output_size=output_size)


def _mlp_argument(call: OpCall) -> str:
    """Returns the name of the argument that holds a dense MLP or experts, or "" if none does."""
    return next((name for name in ("mlp", "experts") if name in call.arguments), "")


def _resize_mlp(
    call: OpCall, *, output_size: int, input_size: int = 0, intermediate_size: int = 0
) -> OpCall:
    """A size that is not given stays as it is."""
    name = _mlp_argument(call)
    mlp = call.arguments[name]
    x = call.arguments["x"]
    input_size = input_size or x.shape[1]
    mlp = replace(
        mlp,
        norm=mlp.norm and replace(mlp.norm, weight=_with_shape(mlp.norm.weight, input_size)),
        gate=mlp.gate and _resize_linear(mlp.gate, rows=intermediate_size, columns=input_size),
        up=_resize_linear(mlp.up, rows=intermediate_size, columns=input_size),
        down=_resize_linear(mlp.down, rows=output_size, columns=intermediate_size),
    )
    resized = call.with_arguments(x=_with_shape(x, call.num_tokens, input_size), **{name: mlp})
    return _resize_residual(resized, output_size)


def _resize_residual(call: OpCall, output_size: int) -> OpCall:
    residual = call.arguments.get("residual")
    if residual is None:
        return call
    return call.with_arguments(residual=_with_shape(residual, *residual.shape[:-1], output_size))


def _resize_linear(
    linear: Linear, *, num_experts: int = 0, rows: int = 0, columns: int = 0
) -> Linear:
    """A size that is not given stays as it is."""
    matrix = linear.matrix
    expert_axes = (num_experts,) if num_experts else matrix.shape[:-2]
    shape = (*expert_axes, rows or matrix.rows, columns or matrix.columns)
    resized = replace(linear, matrix=_resize_matrix(matrix, shape))
    if linear.bias is not None:
        resized = replace(resized, bias=_with_shape(linear.bias, *shape[:-1]))
    if linear.scale is not None and expert_axes:
        resized = replace(resized, scale=_with_shape(linear.scale, *expert_axes))
    return resized


def _resize_matrix(matrix: Matrix, shape: tuple[int, ...]) -> Matrix:
    words: Any = jax.ShapeDtypeStruct(packed_shape(matrix.layout, shape), jnp.int32)
    return replace(matrix, words=words, shape=shape)


def _with_shape(spec: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, spec.dtype)
