"""The emulator must catch each kind of fault that a GPU would show only now and then."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.mosaic.emulator import Emulated
from pallas_kernels.mosaic.launch import launch, shared_array

pytestmark = pytest.mark.gpu_kernels


def no_barrier(threads, x, y, shared):
    threads.store(shared, threads.index(), threads.load(x, threads.index()))
    threads.store(y, threads.index(), threads.load(shared, threads.index() ^ 1))


def overwritten_while_read(threads, x, y, shared):
    threads.store(shared, threads.index(), threads.load(x, threads.index()))
    threads.syncthreads()
    threads.store(shared, threads.index(), threads.load(shared, threads.index() ^ 1))


def no_wait_for_a_copy(threads, x, y, shared):
    threads.cp_async(x, 4 * threads.index(), shared, 4 * threads.index(), offset=0)
    threads.cp_async_commit()
    threads.cp_async_wait(1)
    threads.syncthreads()
    threads.load(shared, 4 * threads.index())


def no_barrier_after_a_copy(threads, x, y, shared):
    threads.cp_async(x, 4 * threads.index(), shared, 4 * threads.index(), offset=0)
    threads.cp_async_commit()
    threads.cp_async_wait(0)
    threads.load(shared, threads.index())


def constant_load_of_an_output(threads, x, y, shared):
    threads.store(y, threads.index(), threads.load(y, threads.index(), constant=True))


def load_of_another_block(threads, x, y, shared):
    index = lax.axis_index("block") * 128 + threads.index()
    threads.store(y, index, threads.load(x, index))
    threads.load(y, index ^ 128)


def misaligned(threads, x, y, shared):
    threads.load(x, threads.index(), 2)


def out_of_bounds(threads, x, y, shared):
    threads.load(x, threads.index() - 1)


def run_two_blocks(body, dependent_launch=False, scratch_types=None):
    threads = Emulated(dependent_launch)
    x = jnp.zeros((8, 64), jnp.int32)
    y = launch(
        threads,
        lambda *refs: body(threads, *refs),
        "faulty",
        x,
        grid={"block": 2},
        out_type=x,
        scratch_types=scratch_types or [shared_array(512)],
        body_waits=True,
    )
    return np.asarray(y)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (no_barrier, "a load races with another thread"),
        (overwritten_while_read, "a store races with another thread"),
        (no_wait_for_a_copy, "or with a copy"),
        (no_barrier_after_a_copy, "a load races with another thread"),
        (constant_load_of_an_output, "a constant load"),
        (load_of_another_block, "races with another block"),
        (misaligned, "misaligned"),
        (out_of_bounds, "out of bounds"),
    ],
)
def test_memory_faults_are_caught(body, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run_two_blocks(body)


def test_a_load_before_the_wait_of_a_dependent_launch_is_caught():
    def body(threads, x, y, shared):
        threads.load(x, threads.index())
        threads.wait_for_previous_kernel()

    run_two_blocks(body)
    with pytest.raises(jax.errors.JaxRuntimeError, match="before the kernel before has ended"):
        run_two_blocks(body, dependent_launch=True)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("fill arrive multiply wait", None),
        ("fill multiply arrive wait", "or with a copy"),
        ("fill arrive multiply fill wait arrive", "or with a copy"),
        ("wait fill arrive multiply", "reuses its registers"),
    ],
)
def test_wgmma_faults_are_caught(order, message):
    hopper = Emulated().hopper

    def body(threads, x, y, *pipeline):
        actions = {
            "fill": lambda: hopper.tma_load(pipeline, 0, x, row=0, column=0),
            "arrive": lambda: hopper.tma_wait(pipeline, 0),
            "multiply": lambda: hopper.wgmma(0, [threads.index()] * 16, pipeline, 0),
            "wait": hopper.wgmma_wait,
        }

        def iterate(*_):
            for name in order.split():
                actions[name]()

        hopper.with_accumulators(1, 8, lambda _: lax.fori_loop(0, 2, iterate, None))

    if message is None:
        run_two_blocks(body, scratch_types=hopper.pipeline_scratch(2, 8))
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run_two_blocks(body, scratch_types=hopper.pipeline_scratch(2, 8))
