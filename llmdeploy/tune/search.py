"""Picks each key's route, then that route's settings: the fastest that passes its check."""

from __future__ import annotations

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from llmdeploy.plans.plan import Kernels
from llmdeploy.progress import log
from llmdeploy.runner.kernel_check.calls import Call
from llmdeploy.runner.kernel_check.outline import outline, with_tiles
from llmdeploy.runner.kernel_check.workers import JobFailed, OutOfTime
from llmdeploy.tune.measurements import Measurements
from pallas_kernels.tiles import Tile, alternatives, look_up, routes

CURRENT = "current"
_WORTHWHILE = 0.98  # of the current time: a smaller gain is noise


class Search:
    """`uses` counts how often steps make each call. Keys that come first in it are served first."""

    def __init__(
        self,
        kernels: Kernels,
        uses: Mapping[Call, int],
        measurements: Measurements,
        save: Callable[[str, Tile], None],
    ) -> None:
        self.kernels, self._measurements, self._save = kernels, measurements, save
        self.calls: dict[str, Counter[Call]] = defaultdict(Counter)
        for call, count in uses.items():
            for key in outline(kernels, call).keys:
                self.calls[key][call] = count
        self.unusable: list[str] = []  # keys for which nothing passes
        self._saving = threading.Lock()

    def choose_routes(self) -> None:
        self._for_each_key(self._choose_route)

    def choose_settings(self) -> None:
        self._for_each_key(self._choose_settings)

    def _for_each_key(self, choose: Callable[[Kernels, str], None]) -> None:
        """All at once, and each against the others' settings as they were at the start."""
        keys, kernels = [key for key in self.calls if key not in self.unusable], self.kernels
        threads = ThreadPoolExecutor(len(keys) + 1)
        try:
            for job in [threads.submit(choose, kernels, key) for key in keys]:
                if not isinstance(job.exception(), OutOfTime):
                    job.result()
        finally:
            threads.shutdown(wait=False)  # Ctrl-C must not wait

    def _choose_route(self, kernels: Kernels, key: str) -> None:
        names = [CURRENT, *all_routes(key)]
        candidates = {
            name: {call: on_route(kernels, call, name) for call in self.calls[key]}
            for name in names
        }
        tiles = {CURRENT: look_up(key, kernels.tiles)} | all_routes(key)
        if not self._keep_best(key, tiles, candidates):
            self.unusable.append(key)

    def _choose_settings(self, kernels: Kernels, key: str) -> None:
        """Varies each setting alone, then tries the best values of all together."""

        def using(tiles: Mapping[str, Tile]) -> dict[str, dict[Call, Kernels]]:
            return {
                name: dict.fromkeys(self.calls[key], with_tiles(kernels, {key: tile}))
                for name, tile in tiles.items()
            }

        current = look_up(key, kernels.tiles)
        choices = alternatives(key, current)
        tiles = {CURRENT: current}
        for setting, values in choices.items():
            tiles |= {f"{setting}={v}": replace(current, **{setting: v}) for v in values}
        costs, together = self._costs(key, using(tiles)), current
        for setting in choices:
            own = [name for name in costs if name.startswith(f"{setting}=")]
            best = tiles[_by_merit(costs, own)[0]] if own else current
            together = replace(together, **{setting: getattr(best, setting)})
        tiles["the best of each setting"] = together
        self._keep_best(key, tiles, using(tiles))

    def _keep_best(
        self, key: str, tiles: Mapping[str, Tile], candidates: Mapping[str, Mapping[Call, Kernels]]
    ) -> bool:
        """Only a candidate that would win needs a check. False if none passes."""
        costs, rank = self._costs(key, candidates), list(self.calls).index(key)
        for name in _by_merit(costs, list(costs)):
            if costs[name] == math.inf:
                continue
            for call, kernels in candidates[name].items():
                self._measurements.start_check(kernels, call, rank)
            problems = (self._measurements.problem(k, c) for c, k in candidates[name].items())
            if problem := next(filter(None, problems), None):
                log.info("%s: rejected %s, which %s", key, name, problem.partition("\n")[0])
                continue
            with self._saving:
                self.kernels = with_tiles(self.kernels, {key: tiles[name]})
                self._save(key, tiles[name])
            before, after = (1e6 * costs[each] for each in (CURRENT, name))
            log.info("%s: %.1f us with %s, from %.1f", key, after, name, before)
            return True
        return False

    def _costs(
        self, key: str, candidates: Mapping[str, Mapping[Call, Kernels]]
    ) -> dict[str, float]:
        """Seconds in all steps together. Infinite for what fails or was not reached in time."""
        counts, rank = self.calls[key], list(self.calls).index(key)
        for calls in candidates.values():
            for call, kernels in calls.items():
                self._measurements.start_timing(kernels, call, rank)
        costs = dict.fromkeys(candidates, math.inf)
        for name, calls in candidates.items():
            try:
                costs[name] = sum(
                    counts[call] * self._measurements.seconds(kernels, call)
                    for call, kernels in calls.items()
                )
            except JobFailed as error:
                log.debug("%s: %s cannot run: %s", key, name, error)
            except OutOfTime:
                if name == CURRENT:
                    raise
        return costs


def all_routes(key: str) -> dict[str, Tile]:
    """Dense matrices may take the GEMM route while experts of the same key take another."""
    found = routes(key)
    if "gemm" in found and "int8" in found:
        found["gemm and int8"] = replace(found["int8"], gemm=True)
    return found


def on_route(kernels: Kernels, call: Call, name: str) -> Kernels:
    """For all of the call's keys, or else a fault under one would fail every route of another."""
    known = {key: all_routes(key) for key in outline(kernels, call).keys}
    return with_tiles(kernels, {key: own[name] for key, own in known.items() if name in own})


def _by_merit(costs: Mapping[str, float], names: list[str]) -> list[str]:
    """The current tile joins them, and comes before any that is not clearly faster."""
    favoured = {**costs, CURRENT: costs[CURRENT] * _WORTHWHILE}
    return sorted(dict.fromkeys([CURRENT, *names]), key=favoured.__getitem__)
