"""Runs the benchmark's stages in order of importance, each within its share of the time."""

import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace

from benchmarks.gpu import serving
from benchmarks.gpu.cases import Variant, row_name, time_variants
from benchmarks.gpu.llama_cpp import LLAMA_CPP, time_llama_cpp
from benchmarks.gpu.report import SERVING
from benchmarks.gpu.route_table import RouteTable, square_projections
from llmdeploy.bench.measure import Case
from llmdeploy.errors import LlmdeployError
from llmdeploy.runner.workers import OutOfTime, Worker
from llmdeploy.tune.command import count_calls, save_tile
from llmdeploy.tune.measurements import Measurements, gpu_worker_pool
from llmdeploy.tune.search import TileSearch

STAGES = ("check", "routes", "settings", "cases", "peer", "http", "host", "types", "starts")
# These are fractions of the time that is left when a stage begins.
_KERNEL_STAGE_SHARE = 0.2  # the most that each of `check`, `routes` and `settings` may take
_LLAMA_CPP_SHARE = 0.2  # what `cases` leaves for `peer`
_GRACE_SECONDS = 15  # kept at the end, for the jobs that have begun
_NUM_MAIN_MODELS = 2  # they get all their stages before any other model gets one
_HTTP_CASE = Case(prompt=4000, gen=200, depth=0, streams=64)
_EXPERTS_IN_HOST = "placement=[{match: '*_exps.weight', to: host}]"
_EXPERTS_IN_HOST_MAX_GEN = 32


class BenchmarkRun:
    def __init__(self, args, report):
        self._args = args
        self._report = report
        self._deadline = report.start_time + args.seconds
        self._tuned_profile = report.folder / "tuned.toml"
        self._tiles = None  # None stands for the profile's own, until a search has added to them

    def run_stages(self, models):
        main_models = models[:_NUM_MAIN_MODELS]
        groups = [main_models] + [[model] for model in models[_NUM_MAIN_MODELS:]]
        for group in groups:
            self._run_if_selected(["check", "routes", "settings"], self._tune_kernels, *group)
            self._run_if_selected(["cases"], self._time_cases, *group)
            self._run_if_selected(["peer"], self._time_llama_cpp, *group)
        self._run_if_selected(["http"], self._time_http, main_models[-1])
        self._run_if_selected(["host"], self._time_experts_in_host, main_models[-1])
        self._run_if_selected(["types"], self._time_weight_types, main_models[0])
        self._run_if_selected(["starts"], self._time_starts, main_models[0])

    def _run_if_selected(self, stages, function, *models):
        """Calls function(*models), which runs those stages, if --only selects any of them."""
        selected = [stage for stage in stages if stage in self._args.only]
        if not selected:
            return
        with self._report.stage(f"{_joined_names(models)}: {', '.join(selected)}"):
            if time.monotonic() > self._deadline:
                raise OutOfTime("no time was left")
            function(*models)

    def _tune_kernels(self, *models):
        plans = [model.plan(tiles=self._tiles) for model in models]
        call_counts = sum(map(count_calls, plans), Counter())
        plan = plans[0]
        names = _joined_names(models)

        def save(key, tile):
            save_tile(plan.profile, self._tuned_profile, key, tile)

        with gpu_worker_pool(plan, call_counts) as workers:
            measurements = Measurements(plan.kernels, workers)
            table = RouteTable(
                f"Routes of {names}",
                plan=plan,
                call_counts=call_counts,
                measurements=measurements,
                report=self._report,
            )
            search = TileSearch(plan.kernels, call_counts, measurements, save=save)
            if "check" in self._args.only:
                with self._kernel_stage("check", workers, f"checking the routes of {names}"):
                    table.check()
            if "routes" in self._args.only:
                with self._kernel_stage("routes", workers, f"timing the routes of {names}"):
                    with suppress(OutOfTime):  # the keys that it has reached still get a choice
                        table.time()
                    search.choose_routes()
            if "settings" in self._args.only:
                with self._kernel_stage("settings", workers, f"choosing the settings of {names}"):
                    search.choose_settings()
        self._tiles = search.kernels.tiles
        for key in search.failed_keys:
            self._report.add_failure(key, "no route gives the reference's result")

    @contextmanager
    def _kernel_stage(self, stage, workers, title):
        """Sets the workers' deadline to the end of that stage's share of the time."""
        later = [name for name in STAGES[STAGES.index(stage) + 1 :] if name in self._args.only]
        # If no whole models follow, the remaining stages share the time equally.
        share = _KERNEL_STAGE_SHARE if "cases" in later else 1 / (1 + len(later))
        now = time.monotonic()
        workers.deadline = now + share * (self._deadline - _GRACE_SECONDS - now)
        with self._report.stage(title):
            yield

    def _time_cases(self, *models):
        plan_options = {
            "tuned": {"tiles": self._tiles},
            "default": {"tiles": {}},
            "gemm": {"kernels": "gemm"},
        }
        variants = []
        for name, options in plan_options.items():
            for model in models:
                model.wait_for_file(self._deadline)
                plan = model.plan(**options)
                if not plan.fits:
                    self._report.add_failure(f"{model.name}, {name}", plan.shortfall())
                elif name != "tuned" or plan.kernels.tiles:  # without tiles, it is the default
                    variants.append(Variant(model, name, plan, model.cases))
        deadline = self._deadline
        if "peer" in self._args.only:
            deadline -= _LLAMA_CPP_SHARE * (deadline - time.monotonic())
        time_variants(variants, self._report, deadline)

    def _time_llama_cpp(self, *models):
        """Every model gets its first case before any gets its second."""
        for index in range(max(len(model.cases) for model in models)):
            for model in models:
                if index < len(model.cases):
                    self._time_llama_cpp_case(model, model.cases[index])

    def _time_llama_cpp_case(self, model, case):
        with self._report.stage(row_name(model, case, LLAMA_CPP)):
            if not model.wait_for_file(self._deadline):
                raise LlmdeployError("the disk has no room for this model's file")
            time_llama_cpp(
                self._args.llama_cpp, model, case, report=self._report, deadline=self._deadline
            )

    def _time_experts_in_host(self, model):
        if not model.plan().model.has_experts:
            return
        first_case = model.cases[0]
        cases = [replace(first_case, gen=min(first_case.gen, _EXPERTS_IN_HOST_MAX_GEN))]
        model.wait_for_file(self._deadline)
        plan = model.plan(tiles=self._tiles, settings=[_EXPERTS_IN_HOST], cases=cases)
        variant = Variant(model, "experts in host", plan, cases)
        time_variants([variant], self._report, self._deadline)

    def _time_weight_types(self, model):
        plan = model.plan(tiles={})
        call_counts = square_projections(plan, self._args.types)
        with gpu_worker_pool(plan, call_counts) as workers:
            workers.deadline = self._deadline - _GRACE_SECONDS
            table = RouteTable(
                "Every weight type",
                plan=plan,
                call_counts=call_counts,
                measurements=Measurements(plan.kernels, workers),
                report=self._report,
            )
            table.check()
            table.time()

    def _time_http(self, model):
        case = self._args.cases[-1] if self._args.cases else _HTTP_CASE
        name = f"{model.name}, {case.streams} clients, {case.prompt} in and {case.gen} out"
        self._add_serving_row(name, model, serving.measure_throughput, case)

    def _time_starts(self, model):
        self._add_serving_row(model.name, model, serving.time_starts)

    def _add_serving_row(self, name, model, function, *arguments):
        """Gets the row's cells from function(recipe, *arguments), in a worker."""
        model.wait_for_file(self._deadline)
        recipe = model.recipe()
        if self._tuned_profile.exists():
            recipe["profile"] = str(self._tuned_profile)
        if self._args.cases:
            recipe["serving"] = {"context": self._args.cases[0].context, "parallel": 1}
        with Worker({}) as worker:
            cells = worker.call(function, recipe, *arguments, deadline=self._deadline)
        self._report.add_rows(SERVING, {name: cells})


def _joined_names(models):
    return " and ".join(model.name for model in models)
