"""The check that a start makes of kernels which have not passed on this machine before.

Workers lower the trials and compute the reference while the weights load. The trials run after
that, one at a time. The KV cache is not allocated yet, so they can use its memory and the scratch.
"""

import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict

import jax
import psutil
from jax.errors import JaxRuntimeError

from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.model_plan import Kernels, ProjectorPlan
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.sites import host_pool
from llmdeploy.progress import progress_stage
from llmdeploy.runner.kernel_check.call_summary import summarize, with_tiles
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.kernel_check.pass_cache import PassCache, call_key
from llmdeploy.runner.kernel_check.plan_calls import projector_calls, step_calls
from llmdeploy.runner.kernel_check.trials import Trial, make_exported_trials
from llmdeploy.runner.model_runner import ModelRunner
from llmdeploy.runner.plan_keys import model_plan_key, projector_key
from llmdeploy.runner.workers import JobFailed, WorkerPool
from llmdeploy.spec.machine import usable_threads
from pallas_kernels.tiles import Tile, routes

_WORKER_BYTES = 1536 << 20  # of host memory, including the reference's arrays
_TRIAL_TIMEOUT_SECONDS = 60  # on a card, where a trial takes far less than one
_MAX_REPORTED_CALLS = 5

_CompiledTrials = list[tuple[Trial, jax.Device, jax.stages.Compiled]]


class _GpuLost(Exception):
    """After a fault or a hang, this process can run nothing more on the card."""


class KernelCheck:
    """Creating it starts the work in the background. Call `finish` once the weights are loaded."""

    def __init__(self, plan: Plan, runners: Sequence[ModelRunner], rank: int) -> None:
        projector = plan.projector if rank == 0 else None
        self._kernels = plan.kernels
        self._passed = PassCache(plan.kernels)
        self._gpus = _one_gpu_of_each_kind(plan, runners[0].sites.all_devices.gpus, rank)
        spare_bytes = psutil.virtual_memory().available - plan.memory[host_pool(rank)].total
        num_workers = max(1, min(usable_threads(), spare_bytes // _WORKER_BYTES))
        self._workers = WorkerPool(num_workers, {"JAX_PLATFORMS": "cpu"})
        # For each worker, one thread waits and one compiles. One more lists the calls.
        self._threads = ThreadPoolExecutor(2 * num_workers + 1, "llmdeploy-check")
        # Both are indexed by `call_key`. A problem of None means that the call has passed.
        self._compiling: dict[str, Future[_CompiledTrials]] = {}
        self._problems: dict[str, str | None] = {}
        # Once the whole plan has passed, a start does not even need to list its calls.
        models = [(model_plan_key(runner.plan), runner.shapes) for runner in runners]
        self._plan_key = f"{models} {projector and projector_key(projector)}"
        self._calls = self._threads.submit(self._list_and_start_calls, runners, projector)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def finish(self) -> None:
        """Runs the trials. If any fail, the error names them, and settings that avoid them."""
        calls = self._calls.result()
        if not calls:
            return
        failures = self._run_trials(calls) if self._compiling else {}
        if not failures:
            self._passed.add(self._plan_key)
            return
        try:
            tiles = self._find_passing_routes(calls, failing=list(failures))
        except _GpuLost:
            tiles = None
        raise _failure_error(self._kernels, failures, tiles)

    def _list_and_start_calls(
        self, runners: Sequence[ModelRunner], projector: ProjectorPlan | None
    ) -> list[OpCall]:
        """Returns the plan's distinct calls, and starts compiling each as soon as it is found."""
        if not self._gpus or self._plan_key in self._passed:
            return []
        calls: dict[OpCall, None] = {}  # an ordered set

        def add(found: Sequence[OpCall]) -> None:
            for call in dict.fromkeys(found):
                self._start_compiling(self._kernels, call)
                calls[call] = None

        for runner in runners:
            for shape in runner.shapes:
                add(step_calls(runner.plan, shape))
        if projector:
            add(projector_calls(projector))
        return list(calls)

    def _start_compiling(self, kernels: Kernels, call: OpCall) -> None:
        def compile_trials() -> _CompiledTrials:
            trials = self._workers.submit(make_exported_trials, kernels, call).result()
            return [(trial, gpu, trial.compile(gpu)) for trial in trials for gpu in self._gpus]

        key = call_key(kernels, call)
        if key not in self._passed and key not in self._compiling and key not in self._problems:
            self._compiling[key] = self._threads.submit(compile_trials)

    def _run_trials(self, calls: list[OpCall]) -> dict[OpCall, str]:
        """Returns what is wrong with each call that fails."""
        failures: dict[OpCall, str] = {}
        with progress_stage("Checking the kernels on this card", len(calls)) as advance:
            for call in calls:
                try:
                    problem = self._find_problem(self._kernels, call)
                except _GpuLost as error:
                    failures[call] = str(error)
                    raise _failure_error(self._kernels, failures, tiles=None) from None
                if problem:
                    failures[call] = problem
                advance(1)
        return failures

    def _find_problem(self, kernels: Kernels, call: OpCall) -> str | None:
        """Runs the trials that `_start_compiling` began, unless their outcome is known."""
        key = call_key(kernels, call)
        if key in self._compiling:
            self._problems[key] = self._run_compiled(self._compiling.pop(key))
            if not self._problems[key]:
                self._passed.add(key)
        return self._problems.get(key)

    def _run_compiled(self, compiling: Future[_CompiledTrials]) -> str | None:
        try:
            compiled_trials = compiling.result()
        except (JobFailed, JaxRuntimeError, ValueError) as error:
            return f"does not compile: {_first_line(error)}"
        timeout = _TRIAL_TIMEOUT_SECONDS if self._kernels.on_gpu else None
        for trial, gpu, compiled in compiled_trials:
            thread = ThreadPoolExecutor(1)  # it can be abandoned if the kernel hangs
            try:
                if problem := thread.submit(trial.find_problem, compiled, gpu).result(timeout):
                    return problem
            except TimeoutError:
                raise _GpuLost("hangs") from None
            except JaxRuntimeError as error:
                raise _GpuLost(f"fails: {_first_line(error)}") from None
            finally:
                thread.shutdown(wait=False)
        return None

    def _find_passing_routes(
        self, calls: list[OpCall], failing: list[OpCall]
    ) -> dict[str, Tile] | None:
        """Returns tile settings with which every call passes, if there are any.

        It tries each route on the keys of the calls that still fail, and keeps it for those keys
        whose calls then all pass.
        """
        keys_by_call = {call: summarize(self._kernels, call).tile_keys for call in calls}

        def keys_read_by(some_calls: list[OpCall]) -> list[str]:
            return sorted({key for call in some_calls for key in keys_by_call[call]})

        route_names = dict.fromkeys(name for key in keys_read_by(failing) for name in routes(key))
        chosen: dict[str, Tile] = {}
        for name in route_names:
            tried = {key: routes(key)[name] for key in keys_read_by(failing) if name in routes(key)}
            still_wrong = keys_read_by(self._failing_calls(calls, chosen | tried))
            chosen |= {key: tile for key, tile in tried.items() if key not in still_wrong}
            failing = self._failing_calls(calls, chosen)
            if not failing:
                return chosen
        return None

    def _failing_calls(self, calls: list[OpCall], tiles: dict[str, Tile]) -> list[OpCall]:
        kernels = with_tiles(self._kernels, tiles)
        for call in calls:
            self._start_compiling(kernels, call)
        return [call for call in calls if self._find_problem(kernels, call)]


def _one_gpu_of_each_kind(plan: Plan, gpus: Sequence[jax.Device], rank: int) -> list[jax.Device]:
    """Chooses among the GPUs of host `rank` that the plan uses."""
    by_kind = {
        gpu.device_kind: gpu
        for index, gpu in enumerate(gpus)
        if gpu.process_index == rank and plan.memory[f"gpu:{index}"].total
    }
    return list(by_kind.values())


def _failure_error(
    kernels: Kernels, failures: dict[OpCall, str], tiles: dict[str, Tile] | None
) -> LlmdeployError:
    """`tiles` are settings that pass. Without any, it advises the next slower kernel family."""
    lines = [f"the {kernels.family} kernels fail their check on this card:"]
    for call, problem in list(failures.items())[:_MAX_REPORTED_CALLS]:
        lines.append(f"  {summarize(kernels, call).kernel_names} in {call} {problem}")
    if len(failures) > _MAX_REPORTED_CALLS:
        lines.append(f"  and {len(failures) - _MAX_REPORTED_CALLS} more")
    if tiles:
        lines.append("Other routes pass the check. Use them with:")
        lines += [f"  --set '{_tile_setting(key, tile)}'" for key, tile in tiles.items()]
    else:
        family = "gemm" if kernels.family == "pallas" else "xla"
        lines += [f"Use the slower {family} kernels with:", f"  --set kernels={family}"]
    return LlmdeployError("\n".join(lines))


def _tile_setting(key: str, tile: Tile) -> str:
    """A profile's tile replaces the built-in one whole, so every field is stated."""
    return f"profile.tiles.{key}=" + json.dumps(asdict(tile)).replace('"', "")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
