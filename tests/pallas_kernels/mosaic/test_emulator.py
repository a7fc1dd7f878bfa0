"""The emulator must catch each kind of fault that a GPU would show only now and then."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

pytestmark = pytest.mark.gpu_kernels


def no_barrier(t, x, y, shared):
    t.store(shared, t.index(), t.load(x, t.index()))
    t.store(y, t.index(), t.load(shared, t.index() ^ 1))


def overwritten_while_read(t, x, y, shared):
    t.store(shared, t.index(), t.load(x, t.index()))
    t.sync()
    t.store(shared, t.index(), t.load(shared, t.index() ^ 1))


def no_wait_for_a_copy(t, x, y, shared):
    t.copy_async(x, 4 * t.index(), shared, 4 * t.index(), offset=0)
    t.commit_copies()
    t.wait_for_copies(1)
    t.sync()
    t.load(shared, 4 * t.index())


def no_barrier_after_a_copy(t, x, y, shared):
    t.copy_async(x, 4 * t.index(), shared, 4 * t.index(), offset=0)
    t.commit_copies()
    t.wait_for_copies(0)
    t.load(shared, t.index())


def constant_load_of_an_output(t, x, y, shared):
    t.store(y, t.index(), t.load(y, t.index(), constant=True))


def load_of_another_block(t, x, y, shared):
    own = lax.axis_index("block") * 128 + t.index()
    t.store(y, own, t.load(x, own))
    t.load(y, own ^ 128)


def misaligned(t, x, y, shared):
    t.load(x, t.index(), 2)


def out_of_bounds(t, x, y, shared):
    t.load(x, t.index() - 1)


def run(body, dependent=False, scratch=None):
    from pallas_kernels.mosaic.emulator import Emulated
    from pallas_kernels.mosaic.launch import launch, shared_array

    t, x = Emulated(dependent), jnp.zeros((8, 64), jnp.int32)
    options = {"out_type": x, "scratch_types": scratch or [shared_array(512)], "body_waits": True}
    return np.asarray(launch(t, lambda *refs: body(t, *refs), "k", x, grid={"block": 2}, **options))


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
def test_faults_of_memory(body, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run(body)


def test_an_input_is_read_before_a_dependent_launch_has_waited():
    def body(t, x, y, shared):
        t.load(x, t.index())
        t.wait_for_inputs()

    run(body)
    with pytest.raises(jax.errors.JaxRuntimeError, match="before the kernel before has ended"):
        run(body, dependent=True)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("fill arrive multiply wait", None),
        ("fill multiply arrive wait", "or with a copy"),
        ("fill arrive multiply fill wait arrive", "or with a copy"),
        ("wait fill arrive multiply", "reuses its registers"),
    ],
)
def test_faults_of_wgmma(order, message):
    from pallas_kernels.mosaic.emulator import Emulated

    hopper = Emulated().hopper

    def body(t, x, y, *ring):
        actions = {
            "fill": lambda: hopper.fill_stage(ring, 0, x, 0, 0),
            "arrive": lambda: hopper.wait_for_stage(ring, 0),
            "multiply": lambda: hopper.wgmma(0, [t.index()] * 16, ring, 0),
            "wait": hopper.wait_for_wgmma,
        }

        def one_round(*_):
            for name in order.split():
                actions[name]()

        hopper.accumulate(1, 8, lambda _: lax.fori_loop(0, 2, one_round, None))

    if message is None:
        run(body, scratch=hopper.ring_scratch(2, 8))
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run(body, scratch=hopper.ring_scratch(2, 8))
