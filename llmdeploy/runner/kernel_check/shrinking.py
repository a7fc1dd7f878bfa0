"""Small versions of a call that run the same code: fewer rows, experts and pages.

Types, columns, head sizes and the number of tokens stay, since they shape a kernel's loops.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.kernel_check.calls import Call, size_of
from llmdeploy.runner.kernel_check.outline import Launch, outline, with_tiles
from llmdeploy.runner.kernel_check.sequences import Sequences
from pallas_kernels.gemm.sizes import DECODED_AT_ONCE, FUSED_ROWS
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from pallas_kernels.routing import Router, Routing

_ROWS = 128  # the most that one block takes
_EXPERTS, _USED_EXPERTS = 3, 2
_LEAST_COLUMNS = 64
_LARGEST_WHOLE_MLP = 128 << 20  # bytes: half of what a plan leaves unused in the pool


def small_versions(kernels: Kernels, call: Call) -> list[tuple[Kernels, Call]]:
    """Each comes with the settings under which it takes the real call's route."""
    if call.state_name:
        return [(kernels, with_state_for(call, Sequences.checked(call)))]
    versions, fewer = [], call
    if "experts" in call.arguments and call.matrices[0].shape[0] > _EXPERTS:
        # One checks the routing among all experts, and the others the matmuls' real widths.
        narrow = _resized(call, hidden=_narrowest(call), inner=_narrowest(call), outputs=_ROWS)
        versions.append((_with_same_tiles(kernels, call, narrow), narrow))
        fewer = _with_few_experts(call)
    if _mlp_name(call) and size_of(fewer.matrices) > _LARGEST_WHOLE_MLP:
        # One matmul's rows are the other's columns, so each is checked beside a small partner.
        first = _matched(kernels, call, partial(_first_half, fewer), slice(0, 1))
        second = _matched(kernels, call, partial(_second_half, fewer), slice(-1, None))
        return [first, second, *versions]
    return [_matched(kernels, call, partial(_cut_rows, fewer), slice(None)), *versions]


def with_state_for(call: Call, sequences: Sequences) -> Call:
    """Only the pages or the states that those sequences use."""
    if not (name := call.state_name):
        return call
    held = sum(sequences.pages) if name == "cache" else len(sequences.counts)
    state = jax.tree.map(lambda x: _spec(x, held, *x.shape[1:]), call.arguments[name])
    return call.changed(**{name: state})


def _matched(
    kernels: Kernels, real: Call, with_rows: Callable[[int], Call], matmuls: slice
) -> tuple[Kernels, Call]:
    """The fewest rows with which those of its matmuls are launched as the real ones are.

    Few rows would be split over more blocks, so it pretends to have fewer processors too.
    """

    def launches(kernels: Kernels, call: Call) -> list[Launch]:
        return [each for each in outline(kernels, call).launches if each.weight_words][matmuls]

    wanted = launches(kernels, real)
    names = [launch.name for launch in wanted]
    if "dequantize" not in names:  # perhaps only because the real matrix is too large for that
        kernels = kernels.model_copy(update={"dequantized_bytes": 0})
    rows = _least_rows(kernels, real)
    while True:
        small = with_rows(rows)
        own = _with_same_tiles(kernels, real, small)
        if [launch.name for launch in launches(own, small)] == names:
            for processors in _processor_counts(kernels.processors):
                scaled = own.model_copy(update={"processors": processors})
                if launches(scaled, small) == wanted:
                    return scaled, small
        if rows >= max((matrix.rows for matrix in real.matrices), default=0):
            return own, small
        rows *= 2


def _least_rows(kernels: Kernels, call: Call) -> int:
    """The gemm kernels take a large matrix in several pieces, and so must the check."""
    if kernels.family == "gemm" and call.operation == "project" and call.tokens > FUSED_ROWS:
        matrix = call.matrices[0]
        if len(matrix.shape) == 2 and matrix.rows * matrix.columns > DECODED_AT_ONCE:
            return DECODED_AT_ONCE // matrix.columns + _ROWS
    return _ROWS


def _processor_counts(most: int) -> list[int]:
    """From 1 up, in steps of a fifth."""
    return sorted({min(round(1.2**power), most) for power in range(48)})


def _with_same_tiles(kernels: Kernels, real: Call, small: Call) -> Kernels:
    """With fewer experts each gets more tokens, which would select other settings."""
    pairs = zip(outline(kernels, small).tiles, outline(kernels, real).tiles, strict=False)
    return with_tiles(kernels, {key: tile for (key, _), (_, tile) in pairs})


def _fewer(matrix: Matrix, rows: int) -> int:
    """A ragged last block stays ragged."""
    return min(matrix.rows, rows + matrix.rows % _ROWS)


def _cut_rows(call: Call, rows: int) -> Call:
    arguments = call.arguments
    if matrix := arguments.get("matrix"):
        return call.changed(matrix=_matrix(matrix, (_fewer(matrix, rows), matrix.columns)))
    if _mlp_name(call):
        return _resized(call, outputs=_fewer(call.matrices[-1], rows))
    if "linears" not in arguments:
        return call
    linears = [_linear(x, rows=_fewer(x.matrix, rows)) for x in arguments["linears"]]
    if (routes := arguments.get("routes")) is not None:
        experts = min(linears[0].matrix.shape[0], routes.shape[1] + 1)
        linears = [_linear(linear, experts=experts) for linear in linears]
    widths = [linear.matrix.rows for linear in linears]
    width = widths[0] if arguments.get("gate") else sum(widths)
    return _with_residual(call.changed(linears=linears), width)


def _with_few_experts(call: Call) -> Call:
    mlp, routing = call.arguments["experts"], call.arguments["routing"]
    parts = {name: _linear(getattr(mlp, name), experts=_EXPERTS) for name in ("gate", "up", "down")}
    router = Router(top_k=min(routing.router.top_k, _USED_EXPERTS))
    scores = _spec(routing.scores, call.tokens, _EXPERTS)
    return call.changed(experts=replace(mlp, **parts), routing=Routing(router, scores))


def _first_half(call: Call, rows: int) -> Call:
    inner = _fewer(call.matrices[0], max(rows, _narrowest(call)))
    return _resized(call, inner=inner, outputs=_ROWS)


def _second_half(call: Call, rows: int) -> Call:
    return _resized(call, hidden=_narrowest(call), outputs=_fewer(call.matrices[-1], rows))


def _narrowest(call: Call) -> int:
    return max(_LEAST_COLUMNS, *(matrix.format.block for matrix in call.matrices))


def _mlp_name(call: Call) -> str:
    return next((name for name in ("mlp", "experts") if name in call.arguments), "")


def _resized(call: Call, *, outputs: int, hidden: int = 0, inner: int = 0) -> Call:
    """A feed-forward network with other widths: of its result, its input, and in between."""
    name, x = _mlp_name(call), call.arguments["x"]
    mlp, hidden = call.arguments[name], hidden or x.shape[1]
    mlp = replace(
        mlp,
        norm=replace(mlp.norm, weight=_spec(mlp.norm.weight, hidden)),
        gate=_linear(mlp.gate, rows=inner, columns=hidden),
        up=_linear(mlp.up, rows=inner, columns=hidden),
        down=_linear(mlp.down, rows=outputs, columns=inner),
    )
    return _with_residual(call.changed(x=_spec(x, call.tokens, hidden), **{name: mlp}), outputs)


def _with_residual(call: Call, width: int) -> Call:
    if (residual := call.arguments.get("residual")) is None:
        return call
    return call.changed(residual=_spec(residual, *residual.shape[:-1], width))


def _linear(linear: Linear, *, experts: int = 0, rows: int = 0, columns: int = 0) -> Linear:
    """Sizes that are not given stay."""
    matrix, bias, scale = linear.matrix, linear.bias, linear.scale
    stack = (experts,) if experts else matrix.shape[:-2]
    shape = (*stack, rows or matrix.rows, columns or matrix.columns)
    return Linear(
        _matrix(matrix, shape),
        bias=None if bias is None else _spec(bias, *shape[:-1]),
        scale=None if scale is None else _spec(scale, *(stack or scale.shape)),
    )


def _matrix(matrix: Matrix, shape: tuple[int, ...]) -> Matrix:
    words: Any = jax.ShapeDtypeStruct(packed_shape(matrix.layout, shape), jnp.int32)
    return replace(matrix, words=words, shape=shape)


def _spec(like: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, like.dtype)
