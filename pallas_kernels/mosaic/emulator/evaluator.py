"""Evaluates a kernel's jaxpr with NumPy, one block at a time.

Pallas's own interpreter has no notion of a thread, so it cannot see a missing barrier. It also
needs XLA, which takes many seconds to compile a kernel's thousands of small operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from pallas_kernels.mosaic.emulator.block import Block

Program = Callable[..., Sequence[Any]]  # maps (block, *inputs) to a list of outputs

_numpy_call = core.Primitive("numpy_call")
_numpy_call.multiple_results = True
_numpy_call.def_abstract_eval(lambda *_, function, results: results)


def numpy_call(
    function: Callable[..., Any], *values: Any, results: Sequence[Any] = ()
) -> list[jax.Array]:
    """Records a call of function(block, *values) in the kernel that is being traced.

    The call happens when a block runs, with NumPy arrays. `results` are its outputs' types.
    """
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return _numpy_call.bind(*values, function=function, results=types)


def _divide(a: Any, b: Any) -> Any:
    """`lax.div` rounds integers towards zero."""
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
    "select_n": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


def compile_jaxpr(closed_jaxpr: Any) -> Program:
    """Turns a jaxpr into a list of NumPy calls on numbered slots, which is quick to run often."""
    jaxpr = closed_jaxpr.jaxpr
    variable_slots: dict[Any, int] = {}
    initial_values: list[Any] = []

    def slot_for(atom: Any) -> int:
        if isinstance(atom, core.Literal):
            initial_values.append(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return len(initial_values) - 1
        if atom not in variable_slots:
            variable_slots[atom] = len(initial_values)
            initial_values.append(None)
        return variable_slots[atom]

    def slots_for(atoms: Sequence[Any]) -> list[int]:
        return [slot_for(atom) for atom in atoms]

    input_slots = slots_for(jaxpr.invars)
    for variable, constant in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
        initial_values[slot_for(variable)] = np.asarray(constant)
    instructions = [
        (_compile_equation(equation), slots_for(equation.invars), slots_for(equation.outvars))
        for equation in jaxpr.eqns
    ]
    output_slots = slots_for(jaxpr.outvars)

    def run(block: Block, *inputs: Any) -> list[Any]:
        values = initial_values.copy()
        for slot, value in zip(input_slots, inputs, strict=True):
            values[slot] = value
        for operation, operand_slots, result_slots in instructions:
            results = operation(block, *[values[slot] for slot in operand_slots])
            for slot, value in zip(result_slots, results or (), strict=True):
                values[slot] = value
        return [values[slot] for slot in output_slots]

    return run


def _compile_equation(equation: Any) -> Program:
    name, params = equation.primitive.name, equation.params
    if name in _ELEMENTWISE:
        function = _ELEMENTWISE[name]
        return lambda _, *values: [function(*values)]
    match name:
        case "numpy_call":
            return params["function"]
        case "axis_index":
            return lambda block: [np.int32(block.grid_position[params["axis_name"]])]
        case "convert_element_type":
            return lambda _, x: [x.astype(params["new_dtype"])]
        case "bitcast_convert_type":
            return lambda _, x: [x.view(params["new_dtype"])]
        case "broadcast_in_dim":
            return lambda _, x: [np.full(params["shape"], x)]
        case "reshard":  # JAX adds these under tensor parallelism
            return lambda _, x: [x]
        case "jit":
            return compile_jaxpr(params["jaxpr"])
        case "cond":
            branches = [compile_jaxpr(branch) for branch in params["branches"]]
            return lambda block, index, *values: branches[index](block, *values)
        case "scan":
            return partial(_run_scan, body=compile_jaxpr(params["jaxpr"]), length=params["length"])
        case "while":
            return partial(
                _run_while,
                condition=compile_jaxpr(params["cond_jaxpr"]),
                body=compile_jaxpr(params["body_jaxpr"]),
                num_condition_constants=params["cond_nconsts"],
                num_body_constants=params["body_nconsts"],
            )
    raise NotImplementedError(f"the emulator has no rule for {name}")


def _run_scan(block: Block, *values: Any, body: Program, length: int) -> Sequence[Any]:
    """Covers only `fori_loop`'s use: the values are constants and then the carry, with no xs."""
    carry: Sequence[Any] = ()
    for _ in range(length):
        carry = body(block, *values[: len(values) - len(carry)], *carry)
        block.check_end_of_iteration()
    return carry


def _run_while(
    block: Block,
    *values: Any,
    condition: Program,
    body: Program,
    num_condition_constants: int,
    num_body_constants: int,
) -> Sequence[Any]:
    num_constants = num_condition_constants + num_body_constants
    condition_constants = values[:num_condition_constants]
    body_constants = values[num_condition_constants:num_constants]
    carry: Sequence[Any] = values[num_constants:]
    while condition(block, *condition_constants, *carry)[0]:
        carry = body(block, *body_constants, *carry)
        block.check_end_of_iteration()
    return carry
