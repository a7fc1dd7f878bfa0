"""The kernels run in Pallas's interpreter, or with LLMDEPLOY_TEST_GPU=1 on this machine's card."""

import os

import jax
import pytest

collect_ignore_glob = ["test_*.py"] if jax.__version_info__ < (0, 11, 2) else []


@pytest.fixture
def mosaic():
    """Makes the operations for an architecture. On a real card, it skips what that cannot run."""
    from pallas_kernels.mosaic.emulator import Emulated
    from pallas_kernels.mosaic.ops import MosaicOps

    def make(architecture="sm_86", processors=2, **tuned):
        if not os.environ.get("LLMDEPLOY_TEST_GPU"):
            return MosaicOps(architecture, processors, tuple(tuned.items()), Emulated())
        if architecture == "sm_90" and jax.devices("cuda")[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper card")
        return MosaicOps(architecture, processors, tuple(tuned.items()))

    return make
