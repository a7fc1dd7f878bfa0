"""Evaluates a kernel's jaxpr with NumPy, one block at a time.

Pallas's own interpreter has no notion of a thread, so it cannot see a missing barrier, and it
takes XLA many seconds to compile a kernel's thousands of small operations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from pallas_kernels.mosaic.emulator.block import Block

Program = Callable[..., Sequence[Any]]  # (block, *values) to values

_stand_in = core.Primitive("stand_in")
_stand_in.multiple_results = True
_stand_in.def_abstract_eval(lambda *_, function, results: results)


def stand_in(
    function: Callable[..., Any], *values: Any, results: Sequence[Any] = ()
) -> list[jax.Array]:
    """Traces a call of function(block, *values). `results` are their shapes and dtypes."""
    types = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in results)
    return _stand_in.bind(*values, function=function, results=types)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": _divide,
    "eq": np.equal,
    "exp": np.exp,
    "exp2": np.exp2,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


def program(closed: Any) -> Program:
    jaxpr = closed.jaxpr
    slots: dict[Any, int] = {}
    initial: list[Any] = []

    def slot(atom: Any) -> int:
        if isinstance(atom, core.Literal):
            initial.append(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return len(initial) - 1
        if atom not in slots:
            slots[atom] = len(initial)
            initial.append(None)
        return slots[atom]

    inputs = list(map(slot, jaxpr.invars))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        initial[slot(variable)] = np.asarray(value)
    steps = [
        (_operation(e), list(map(slot, e.invars)), list(map(slot, e.outvars))) for e in jaxpr.eqns
    ]
    outputs = list(map(slot, jaxpr.outvars))

    def run(block: Block, *arguments: Any) -> list[Any]:
        values = initial.copy()
        for place, value in zip(inputs, arguments, strict=True):
            values[place] = value
        for operation, sources, targets in steps:
            results = operation(block, *[values[source] for source in sources])
            for place, value in zip(targets, results or (), strict=True):
                values[place] = value
        return [values[place] for place in outputs]

    return run


def _operation(equation: Any) -> Program:
    name, params = equation.primitive.name, equation.params
    if function := _ELEMENTWISE.get(name):
        return lambda _, *values: [function(*values)]
    match name:
        case "stand_in":
            return params["function"]
        case "axis_index":
            return lambda block: [np.int32(block.position[params["axis_name"]])]
        case "convert_element_type":
            return lambda _, x: [x.astype(params["new_dtype"])]
        case "bitcast_convert_type":
            return lambda _, x: [x.view(params["new_dtype"])]
        case "broadcast_in_dim":
            return lambda _, x: [np.full(params["shape"], x)]
        case "reshard":  # JAX adds these under tensor parallelism
            return lambda _, x: [x]
        case "jit":
            return program(params["jaxpr"])
        case "cond":
            branches = list(map(program, params["branches"]))
            return lambda block, which, *values: branches[which](block, *values)
        case "scan":
            return partial(_scan, program(params["jaxpr"]), params["length"])
        case "while":
            condition, body = program(params["cond_jaxpr"]), program(params["body_jaxpr"])
            return partial(_while, condition, body, params["cond_nconsts"], params["body_nconsts"])
    raise NotImplementedError(f"the emulator has no rule for {name}")


def _scan(body: Program, length: int, block: Block, *values: Any) -> Sequence[Any]:
    """Only as `fori_loop` uses it: constants, then the carried values, and no scanned arrays."""
    carried: Sequence[Any] = ()
    for _ in range(length):
        carried = body(block, *values[: len(values) - len(carried)], *carried)
        block.end_iteration()
    return carried


def _while(
    condition: Program, body: Program, first: int, second: int, block: Block, *values: Any
) -> Sequence[Any]:
    carried: Sequence[Any] = values[first + second :]
    while condition(block, *values[:first], *carried)[0]:
        carried = body(block, *values[first : first + second], *carried)
        block.end_iteration()
    return carried
