"""The stages of a run, in order of importance, each within its share of the time."""

import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from benchmarks.gpu import serving
from benchmarks.gpu.cases import Variant, row_name, time_variants
from benchmarks.gpu.kernels import Routes, calls_of_every_type
from benchmarks.gpu.peer import PEER, time_peer
from llmdeploy.bench.measure import Case
from llmdeploy.errors import LlmdeployError
from llmdeploy.runner.kernel_check.workers import OutOfTime, Worker
from llmdeploy.tune.command import calls_of, save_tile
from llmdeploy.tune.measurements import Measurements, card_workers
from llmdeploy.tune.search import Search

STAGES = ("check", "routes", "settings", "cases", "peer", "http", "host", "types", "starts")
# The most that each may take of the time that is left when it begins.
_SHARES = {"check": 0.2, "routes": 0.2, "settings": 0.2}
_PEERS_SHARE = 0.2  # of what is left when the cases begin
_ENDING = 15  # seconds, for the jobs that have begun
_MAIN_MODELS = 2  # they get all their stages before any other gets one
_SATURATED = Case(prompt=4000, gen=200, depth=0, streams=64)
_EXPERTS_IN_HOST = "placement=[{match: '*_exps.weight', to: host}]"


class Run:
    def __init__(self, args, report):
        self._args, self._report = args, report
        self._deadline = report.began + args.seconds
        self._tuned = report.folder / "tuned.toml"
        self._tiles = None  # the profile's own, until a search has added to them

    def everything(self, models):
        main = models[:_MAIN_MODELS]
        for group in (main, *([model] for model in models[_MAIN_MODELS:])):
            names = " and ".join(model.name for model in group)
            for stages, work in (
                (("check", "routes", "settings"), self._kernels),
                (("cases",), self._cases),
                (("peer",), self._peer),
            ):
                self._if_wanted(stages, names, partial(work, group))
        self._if_wanted(("http",), main[-1].name, partial(self._http, main[-1]))
        self._if_wanted(("host",), main[-1].name, partial(self._experts_in_host, main[-1]))
        self._if_wanted(("types",), main[0].name, partial(self._types, main[0]))
        self._if_wanted(("starts",), main[0].name, partial(self._starts, main[0]))

    def _if_wanted(self, stages, subject, work):
        if wanted := [stage for stage in stages if stage in self._args.only]:
            with self._report.stage(f"{subject}: {', '.join(wanted)}"):
                if time.monotonic() > self._deadline:
                    raise OutOfTime("no time was left")
                work()

    def _kernels(self, models):
        plans = [model.plan(tiles=self._tiles) for model in models]
        uses = sum(map(calls_of, plans), Counter())
        plan, names = plans[0], " and ".join(model.name for model in models)
        with card_workers(plan, uses) as workers:
            measurements = Measurements(plan.kernels, workers)
            routes = Routes(f"Routes of {names}", plan, uses, measurements, self._report)
            save = partial(save_tile, plan.profile, self._tuned)
            search = Search(plan.kernels, uses, measurements, save)
            if "check" in self._args.only:
                with self._share("check", workers, f"checking the routes of {names}"):
                    routes.check()
            if "routes" in self._args.only:
                with self._share("routes", workers, f"timing the routes of {names}"):
                    with suppress(OutOfTime):  # the keys that it has reached still get a choice
                        routes.time()
                    search.choose_routes()
            if "settings" in self._args.only:
                with self._share("settings", workers, f"choosing the settings of {names}"):
                    search.choose_settings()
        self._tiles = search.kernels.tiles
        for key in search.unusable:
            self._report.fail(key, "no route gives the reference's result")

    @contextmanager
    def _share(self, stage, workers, title):
        now = time.monotonic()
        # With only kernels to measure, nothing needs to be kept for later.
        later = [name for name in STAGES[STAGES.index(stage) + 1 :] if name in self._args.only]
        share = _SHARES[stage] if "cases" in later else 1 / (1 + len(later))
        workers.deadline = now + share * (self._deadline - _ENDING - now)
        with self._report.stage(title):
            yield

    def _cases(self, models):
        variants = []
        for name, options in (
            ("tuned", {"tiles": self._tiles}),
            ("default", {"tiles": {}}),
            ("gemm", {"kernels": "gemm"}),
        ):
            for model in models:
                model.weights_file(self._deadline)
                plan = model.plan(**options)
                if not plan.fits:
                    self._report.fail(f"{model.name}, {name}", plan.shortfall())
                elif name != "tuned" or plan.kernels.tiles:
                    variants.append(Variant(model, name, plan, model.cases))
        left = self._deadline - time.monotonic()
        kept = _PEERS_SHARE * left if "peer" in self._args.only else 0
        time_variants(variants, self._report, self._deadline - kept)

    def _peer(self, models):
        for number in range(max(len(model.cases) for model in models)):
            for model in models:
                for case in model.cases[number : number + 1]:
                    with self._report.stage(row_name(model, case, PEER)):
                        if not model.weights_file(self._deadline):
                            raise LlmdeployError("the disk has no room for this model's file")
                        time_peer(self._args.llama_cpp, model, case, self._report, self._deadline)

    def _experts_in_host(self, model):
        if not any(layer.experts for layer in model.plan().model.layers):
            return
        cases = [replace(model.cases[0], gen=min(model.cases[0].gen, 32))]
        model.weights_file(self._deadline)
        plan = model.plan(tiles=self._tiles, settings=[_EXPERTS_IN_HOST], cases=cases)
        variant = Variant(model, "experts in host", plan, cases)
        time_variants([variant], self._report, self._deadline)

    def _types(self, model):
        plan = model.plan(tiles={})
        calls = calls_of_every_type(plan, self._args.types)
        with card_workers(plan, calls) as workers:
            workers.deadline = self._deadline - _ENDING
            measurements = Measurements(plan.kernels, workers)
            routes = Routes("Every weight type", plan, calls, measurements, self._report)
            routes.check()
            routes.time()

    def _http(self, model):
        case = self._args.cases[-1] if self._args.cases else _SATURATED
        name = f"{model.name}, {case.streams} clients, {case.prompt} in and {case.gen} out"
        self._serve(name, model, serving.saturate, case)

    def _starts(self, model):
        self._serve(model.name, model, serving.time_starts)

    def _serve(self, name, model, function, *arguments):
        model.weights_file(self._deadline)
        recipe = model.recipe() | ({"profile": str(self._tuned)} if self._tuned.exists() else {})
        if self._args.cases:
            recipe["serving"] = {"context": self._args.cases[0].context, "parallel": 1}
        worker = Worker({})
        try:
            cells = worker.call(function, recipe, *arguments, deadline=self._deadline)
        finally:
            worker.kill()
        self._report.put("Serving", {name: cells})
