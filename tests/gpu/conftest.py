"""The kernels run in the emulator, or with LLMDEPLOY_TEST_GPU=1 on this machine's card."""

import os
from dataclasses import replace

import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def recent_jax():
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU kernels need JAX 0.11.2, and so Python 3.12")


@pytest.fixture
def mosaic():
    """Makes the operations for an architecture, with `settings` over every default tile.

    On a real card, it skips what that cannot run.
    """
    from pallas_kernels.mosaic.emulator import Emulated
    from pallas_kernels.mosaic.ops import MosaicOps

    def make(architecture="sm_86", processors=2, **settings):
        class Adjusted(MosaicOps):
            def tile(self, key):
                return replace(super().tile(key), **settings)

        kind = Adjusted if settings else MosaicOps
        if not os.environ.get("LLMDEPLOY_TEST_GPU"):
            return kind(architecture, processors, threads=Emulated())
        if architecture == "sm_90" and jax.devices("cuda")[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper card")
        return kind(architecture, processors)

    return make
