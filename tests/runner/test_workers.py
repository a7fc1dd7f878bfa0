"""The processes that lower steps, and that check and time kernels."""

import os
import time

import pytest

from llmdeploy.runner.workers import JobFailed, OutOfTime, Worker, WorkerPool


@pytest.mark.quick
def test_a_failure_costs_only_its_own_job():
    with WorkerPool(1, {"JAX_PLATFORMS": "cpu"}) as workers:
        jobs = (os.getpid,), (int, "x"), (os.getpid,), (os._exit, 9), (os.getpid,)
        first, raised, second, died, third = [workers.submit(*job) for job in jobs]
        with pytest.raises(JobFailed, match="ValueError"):
            raised.result()
        with pytest.raises(JobFailed, match="exit status 9"):
            died.result()
        assert first.result() == second.result() != third.result()
        workers.deadline = time.monotonic()
        with pytest.raises(OutOfTime):
            workers.submit(os.getpid).result()


def test_a_job_that_hangs_is_killed_at_its_deadline():
    worker = Worker({"JAX_PLATFORMS": "cpu"})
    pid = worker.call(os.getpid)
    with pytest.raises(OutOfTime):
        worker.call(time.sleep, 1000, deadline=time.monotonic() + 0.1)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
