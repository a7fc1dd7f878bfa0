"""The operations of a site."""

import jax
import numpy as np
import pytest

from llmdeploy.ops.interface import XlaOps
from llmdeploy.runner.sites import SiteOps


@pytest.mark.quick
def test_equal_operations_are_traced_once():
    traced = []

    class Counting(XlaOps):
        def scaled(self, x, *, by):
            traced.append(by)
            return x * by, "a static result"

    def function(x):
        for by in (2, 2, 3):
            x, text = SiteOps("gpu:0", Counting()).scaled(x, by=by)
            assert text == "a static result"
        return x

    assert jax.jit(function)(np.float32(1)) == 12 and traced == [2, 3]
