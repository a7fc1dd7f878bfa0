"""The check that a start makes of kernels which have not passed on this machine before.

Workers lower the trials and compute the reference while the weights load. The trials run after
that and before the KV cache is allocated, one at a time, in the room of the cache and the scratch.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import jax
import psutil
from jax.errors import JaxRuntimeError

from llmdeploy.errors import LlmdeployError
from llmdeploy.plans.plan import Kernels, ModelPlan, Plan, ProjectorPlan, host_pool
from llmdeploy.progress import stage
from llmdeploy.runner.kernel_check.calls import Call, projector_calls, step_calls
from llmdeploy.runner.kernel_check.outline import outline, with_tiles
from llmdeploy.runner.kernel_check.passed import Passed, subject_of
from llmdeploy.runner.kernel_check.trials import Trial, lowered_trials_of
from llmdeploy.runner.kernel_check.workers import JobFailed, Workers
from llmdeploy.runner.model_runner import ModelRunner
from llmdeploy.spec.machine import usable_threads
from pallas_kernels.tiles import Tile, routes

_WORKER_BYTES = 3 << 29  # with the reference's arrays
_LONGEST_RUN = 60  # seconds on a card; a trial takes far less than one
_MOST_NAMED = 5  # of the calls that fail
Compiled = list[tuple[Trial, jax.Device, jax.stages.Compiled]]


class _CardLost(Exception):
    """After a fault or a hang, this process can run nothing more on the card."""


class KernelCheck:
    """Making it starts the work. Call `finish` once the weights are loaded."""

    def __init__(self, plan: Plan, runners: Sequence[ModelRunner], rank: int) -> None:
        projector = plan.projector if rank == 0 else None
        self._kernels, self._passed = plan.kernels, Passed(plan.kernels)
        gpus = runners[0].sites.all_devices.gpus
        local = [gpu for gpu in gpus if gpu.process_index == rank]
        used = [gpu for gpu in local if plan.memory[f"gpu:{gpus.index(gpu)}"].total]
        self._devices = list({gpu.device_kind: gpu for gpu in used}.values())
        spare = psutil.virtual_memory().available - plan.memory[host_pool(rank)].total
        count = max(1, min(usable_threads(), spare // _WORKER_BYTES))
        self._workers = Workers(count, {"JAX_PLATFORMS": "cpu"})
        self._threads = ThreadPoolExecutor(2 * count + 1, "llmdeploy-check")
        self._compiling: dict[str, Future[Compiled]] = {}
        self._problems: dict[str, str | None] = {}
        self._whole_plan = str([*map(_steps_of, runners), projector])
        self._calls = self._threads.submit(self._begin, runners, projector)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def finish(self) -> None:
        """Raises an error that names each wrong kernel, and a setting that avoids them."""
        if not (calls := self._calls.result()):
            return
        failed: dict[Call, str] = {}
        try:
            if self._compiling:
                with stage("Checking the kernels on this card", len(calls)) as advance:
                    for call in calls:
                        if problem := self._problem(self._kernels, call):
                            failed[call] = problem
                        advance(1)
        except _CardLost as lost:
            raise self._refusal(failed | {call: str(lost)}, None) from None
        if failed:
            try:
                tiles = self._routes_that_pass(calls, list(failed))
            except _CardLost:
                tiles = None
            raise self._refusal(failed, tiles)
        self._passed.add(self._whole_plan)

    def _begin(self, runners: Sequence[ModelRunner], projector: ProjectorPlan | None) -> list[Call]:
        if not self._devices or self._whole_plan in self._passed:
            return []
        calls: dict[Call, None] = {}

        def add(found: Sequence[Call]) -> None:
            for call in dict.fromkeys(found):
                self._start_compiling(self._kernels, call)
                calls[call] = None

        for runner in runners:
            for shape in runner.shapes:
                add(step_calls(runner.plan, shape))
        if projector:
            add(projector_calls(projector))
        return list(calls)

    def _start_compiling(self, kernels: Kernels, call: Call) -> None:
        def compile_trials() -> Compiled:
            trials = self._workers.submit(lowered_trials_of, kernels, call).result()
            return [(trial, gpu, trial.compile(gpu)) for trial in trials for gpu in self._devices]

        subject = subject_of(kernels, call)
        if not any(subject in known for known in (self._passed, self._compiling, self._problems)):
            self._compiling[subject] = self._threads.submit(compile_trials)

    def _problem(self, kernels: Kernels, call: Call) -> str | None:
        subject = subject_of(kernels, call)
        if subject in self._compiling:
            self._problems[subject] = self._run(self._compiling.pop(subject))
            if not self._problems[subject]:
                self._passed.add(subject)
        return self._problems.get(subject)

    def _run(self, compiling: Future[Compiled]) -> str | None:
        try:
            compiled = compiling.result()
        except (JobFailed, JaxRuntimeError, ValueError) as error:
            return f"does not compile: {_first_line(error)}"
        for trial, device, program in compiled:
            runner = ThreadPoolExecutor(1)
            try:
                running = runner.submit(trial.problem, program, device)
                if problem := running.result(_LONGEST_RUN if self._kernels.on_gpu else None):
                    return problem
            except TimeoutError:
                raise _CardLost("hangs") from None
            except JaxRuntimeError as error:
                raise _CardLost(f"fails: {_first_line(error)}") from None
            finally:
                runner.shutdown(wait=False)
        return None

    def _routes_that_pass(self, calls: list[Call], failed: list[Call]) -> dict[str, Tile] | None:
        """Tries each route on the keys of the calls that still fail, and keeps what helps."""
        keys = {call: set(outline(self._kernels, call).keys) for call in calls}
        suspects = sorted({key for call in failed for key in keys[call]})
        chosen: dict[str, Tile] = {}
        for name in dict.fromkeys(name for key in suspects for name in routes(key)):
            open_keys = sorted({key for call in failed for key in keys[call]})
            tried = {key: routes(key)[name] for key in open_keys if name in routes(key)}
            wrong = self._failing(chosen | tried, calls)
            chosen |= {k: tile for k, tile in tried.items() if not any(k in keys[c] for c in wrong)}
            if not (failed := self._failing(chosen, calls)):
                return chosen
        return None

    def _failing(self, tiles: dict[str, Tile], calls: list[Call]) -> list[Call]:
        kernels = with_tiles(self._kernels, tiles)
        for call in calls:
            self._start_compiling(kernels, call)
        return [call for call in calls if self._problem(kernels, call)]

    def _refusal(self, failed: dict[Call, str], tiles: dict[str, Tile] | None) -> LlmdeployError:
        lines = [f"the {self._kernels.family} kernels fail their check on this card:"]
        for call, problem in list(failed.items())[:_MOST_NAMED]:
            lines.append(f"  {outline(self._kernels, call).kernel_names} in {call} {problem}")
        if len(failed) > _MOST_NAMED:
            lines.append(f"  and {len(failed) - _MOST_NAMED} more")
        if tiles:
            lines.append("Other routes pass the check. Use them with:")
            lines += [f"  --set '{_setting(key, tile)}'" for key, tile in tiles.items()]
        else:
            family = "gemm" if self._kernels.family == "pallas" else "xla"
            lines += [f"Use the slower {family} kernels with:", f"  --set kernels={family}"]
        return LlmdeployError("\n".join(lines))


def _steps_of(runner: ModelRunner) -> tuple[Any, ...]:
    network = runner.plan
    return network.model_dump_json(include=set(ModelPlan.model_fields)), runner.shapes


def _setting(key: str, tile: Tile) -> str:
    """A profile's tile replaces the built-in one whole, so every setting is stated."""
    return f"profile.tiles.{key}=" + json.dumps(asdict(tile)).replace('"', "")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
