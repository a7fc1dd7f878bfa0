import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.lanes import lanes
from tests.kit.matmul_case import matmul_error


def cpu_seconds():
    times = psutil.Process().cpu_times()
    return times.user + times.system


def test_several_callers_share_the_workers_which_then_sleep():
    def worst_error(threads):
        ops = CpuOps(instruction_sets()[0], threads)
        return max(
            matmul_error(ops.project, lanes, ["Q8_0"], rows=640, columns=64, tokens=8)
            for _ in range(10)
        )

    with ThreadPoolExecutor(3) as callers:
        assert max(callers.map(worst_error, (2, 5, 9))) < 0.012
    time.sleep(1)
    before = cpu_seconds()
    time.sleep(0.5)
    assert cpu_seconds() - before < 0.1
