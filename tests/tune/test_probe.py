"""The timing that `profile probe` is built on."""

import time

import pytest

from llmdeploy.tune import probe

pytestmark = pytest.mark.quick


def test_a_slow_warm_up_call_is_not_timed():
    delays = [0.2, 0, 0, 0]
    assert probe.seconds(lambda: time.sleep(delays.pop(0)), budget=0) < 0.2
    assert not delays
