"""An emulated launch: traces a kernel's body, and runs its grid in a host callback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.mosaic.emulator.block import NO_THREAD, Block, KernelFault, Memory
from pallas_kernels.mosaic.emulator.evaluator import program, stand_in


@dataclass(frozen=True)
class EmulatedRef:
    number: int  # in `Block.memories`
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Any) -> jax.Array:
        """One int32, which every thread reads."""

        def read(block: Block, *position: Any) -> list[Any]:
            if not all(0 <= at < size for at, size in zip(position, self.shape, strict=True)):
                raise KernelFault(f"{position} is outside {self.shape}")
            memory = block.memories[self.number]
            places = memory.places(np.array([np.ravel_multi_index(position, self.shape)]), 1, 32)
            return [block.read(memory, places, NO_THREAD).view(np.int32)[0, 0]]

        position = index if isinstance(index, tuple) else (index,)
        return stand_in(read, *position, results=[jax.ShapeDtypeStruct((), jnp.int32)])[0]


def launch(
    body: Callable[..., None],
    name: str,
    *operands: Any,
    dependent: bool,
    out_type: Any,
    grid: tuple[int, ...],
    grid_names: tuple[str, ...],
    scratch_types: Sequence[Any] = (),
) -> Any:
    """As `plgpu.kernel`. An operand that is a `jax.Ref` is updated in place."""
    in_place = [i for i, operand in enumerate(operands) if isinstance(operand, jax.Ref)]
    arrays = [x[...] if i in in_place else x for i, x in enumerate(operands)]
    outputs = jax.tree.leaves(out_type)
    refs = [
        EmulatedRef(number, tuple(each.shape), np.dtype(each.dtype))
        for number, each in enumerate([*arrays, *outputs, *scratch_types])
    ]
    axes = list(zip(grid_names, grid, strict=True))
    run_block = program(jax.make_jaxpr(lambda: body(*refs), axis_env=axes)())
    changed = [*in_place, *range(len(arrays), len(arrays) + len(outputs))]

    def run_grid(*given: Any) -> list[np.ndarray]:
        memories = [Memory(array, writable=i in in_place) for i, array in enumerate(given)]
        memories += [Memory.garbage(each.shape, each.dtype) for each in outputs]
        positions, published, start = list(product(*map(range, grid))), set[int](), 1
        for i in np.random.default_rng(0).permutation(len(positions)):  # a GPU promises no order
            shared = [Memory.garbage(s.shape, s.dtype, shared=True) for s in scratch_types]
            position = dict(zip(grid_names, positions[i], strict=True))
            block = Block(memories + shared, position, start, published, inputs_ready=not dependent)
            try:
                with np.errstate(all="ignore"):
                    run_block(block)
                block.end()
            except KernelFault as fault:
                raise KernelFault(f"{name}, block {position}: {fault}") from fault
            start = block.now + 1
        for number, array in enumerate(given):
            if (
                number not in in_place
                and memories[number].array.tobytes() != np.array(array).tobytes()
            ):
                raise KernelFault(f"{name} does not leave its counters at zero")
        return [memories[number].array for number in changed]

    types = [jax.ShapeDtypeStruct(refs[number].shape, refs[number].dtype) for number in changed]
    results = jax.pure_callback(run_grid, types, *arrays)
    for number, result in zip(in_place, results, strict=False):
        operands[number][...] = result
    return jax.tree.unflatten(jax.tree.structure(out_type), results[len(in_place) :])
