"""An emulated launch: it traces a kernel's body, and runs the grid in a host callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.mosaic.emulator.block import NO_THREAD, Block, KernelFault, Memory
from pallas_kernels.mosaic.emulator.evaluator import compile_jaxpr, numpy_call


@dataclass(frozen=True)
class EmulatedRef:
    """What a kernel's body gets in place of a Pallas ref."""

    memory_index: int  # in `Block.memories`
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Any) -> jax.Array:
        """Loads one int32 scalar, which every thread reads."""

        def read(block: Block, *position: Any) -> list[Any]:
            if not all(0 <= i < size for i, size in zip(position, self.shape, strict=True)):
                raise KernelFault(f"{position} is outside {self.shape}")
            memory = block.memories[self.memory_index]
            addresses = memory.addresses(np.array([np.ravel_multi_index(position, self.shape)]), 1)
            return [block.read(memory, addresses, NO_THREAD).view(np.int32)[0, 0]]

        position = index if isinstance(index, tuple) else (index,)
        return numpy_call(read, *position, results=[jax.ShapeDtypeStruct((), jnp.int32)])[0]


def launch(
    body: Callable[..., None],
    name: str,
    *operands: Any,
    dependent_launch: bool,
    out_type: Any,
    grid: tuple[int, ...],
    grid_names: tuple[str, ...],
    scratch_types: Sequence[Any] = (),
) -> Any:
    """Does what a `plgpu.kernel` does. An operand that is a `jax.Ref` is updated in place."""
    mutable = [i for i, operand in enumerate(operands) if isinstance(operand, jax.Ref)]
    inputs = [operand[...] if i in mutable else operand for i, operand in enumerate(operands)]
    output_types = jax.tree.leaves(out_type)
    refs = [
        EmulatedRef(i, tuple(array.shape), np.dtype(array.dtype))
        for i, array in enumerate([*inputs, *output_types, *scratch_types])
    ]
    grid_axes = list(zip(grid_names, grid, strict=True))
    run_block = compile_jaxpr(jax.make_jaxpr(lambda: body(*refs), axis_env=grid_axes)())
    written = [*mutable, *range(len(inputs), len(inputs) + len(output_types))]

    def run_blocks(global_memory: list[Memory]) -> None:
        positions = list(product(*map(range, grid)))
        published_times: set[int] = set()
        time = 1
        # A GPU promises no order of blocks, so they run in a shuffled one.
        for i in np.random.default_rng(0).permutation(len(positions)):
            shared_memory = [
                Memory.uninitialized(scratch.shape, scratch.dtype, shared=True)
                for scratch in scratch_types
            ]
            block = Block(
                memories=global_memory + shared_memory,
                grid_position=dict(zip(grid_names, positions[i], strict=True)),
                start_time=time,
                published_times=published_times,
                previous_kernel_done=not dependent_launch,
            )
            try:
                with np.errstate(all="ignore"):
                    run_block(block)
                block.check_end_of_block()
            except KernelFault as fault:
                raise KernelFault(f"{name}, block {block.grid_position}: {fault}") from fault
            time = block.now + 1

    def run_kernel(*arrays: Any) -> list[np.ndarray]:
        memories = [Memory(array, writable=i in mutable) for i, array in enumerate(arrays)]
        memories += [Memory.uninitialized(output.shape, output.dtype) for output in output_types]
        run_blocks(memories)
        # The counters of `is_last_block` are the only read-only inputs that a kernel can change.
        for i, array in enumerate(arrays):
            if i not in mutable and memories[i].array.tobytes() != np.array(array).tobytes():
                raise KernelFault(f"{name} does not leave its counters at zero")
        return [memories[i].array for i in written]

    result_types = [jax.ShapeDtypeStruct(refs[i].shape, refs[i].dtype) for i in written]
    results = jax.pure_callback(run_kernel, result_types, *inputs)
    for i, result in zip(mutable, results[: len(mutable)], strict=True):
        operands[i][...] = result
    return jax.tree.unflatten(jax.tree.structure(out_type), results[len(mutable) :])
