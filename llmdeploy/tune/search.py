"""Picks each tile key's route, then that route's settings: the fastest that passes its check.

A key names an architecture, a weight type or head size, and a batch size. A route is one method
of computing it, such as `mma`, `wgmma` or `int8`. See `pallas_kernels.tiles`.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.progress import log
from llmdeploy.runner.kernel_check.call_summary import summarize, with_tiles
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.workers import JobFailed, OutOfTime
from llmdeploy.tune.measurements import Measurements
from pallas_kernels.tiles import Tile, alternatives, look_up, routes

CURRENT = "current"  # the name of the candidate that changes nothing
_NOISE_MARGIN = 0.98  # a candidate must take less than this fraction of the current time


@dataclass(frozen=True)
class _Candidate:
    tile: Tile  # what the key gets if this candidate wins
    kernels_by_call: Mapping[OpCall, Kernels]  # the settings that each call is measured with


class TileSearch:
    def __init__(
        self,
        kernels: Kernels,
        call_counts: Mapping[OpCall, int],
        measurements: Measurements,
        save: Callable[[str, Tile], None],
    ) -> None:
        """The keys of the first calls are measured first. `save` is given each key's winner."""
        self.kernels = kernels  # with every winner so far
        self.failed_keys: list[str] = []  # those for which no route passes
        self.calls_by_key: dict[str, Counter[OpCall]] = defaultdict(Counter)
        for call, count in call_counts.items():
            for key in summarize(kernels, call).tile_keys:
                self.calls_by_key[key][call] = count
        self._measurements = measurements
        self._save = save
        self._save_lock = threading.Lock()

    def choose_routes(self) -> None:
        self._for_each_key(self._choose_route)

    def choose_settings(self) -> None:
        self._for_each_key(self._choose_settings)

    def _for_each_key(self, choose: Callable[[Kernels, str], None]) -> None:
        """Searches all keys at once, each with the others' settings as they were at the start."""
        keys = [key for key in self.calls_by_key if key not in self.failed_keys]
        kernels = self.kernels
        threads = ThreadPoolExecutor(len(keys) + 1)
        try:
            jobs = [threads.submit(choose, kernels, key) for key in keys]
            for job in jobs:
                if not isinstance(job.exception(), OutOfTime):
                    job.result()
        finally:
            threads.shutdown(wait=False)  # Ctrl-C must not wait

    def _choose_route(self, kernels: Kernels, key: str) -> None:
        calls = self.calls_by_key[key]
        tiles = {CURRENT: look_up(key, kernels.tiles)} | tunable_routes(key)
        candidates = {
            name: _Candidate(tile, {call: with_route(kernels, call, name) for call in calls})
            for name, tile in tiles.items()
        }
        if not self._keep_best(key, candidates):
            self.failed_keys.append(key)

    def _choose_settings(self, kernels: Kernels, key: str) -> None:
        """Varies each setting alone, then also tries the best values of all of them together."""

        def candidate(tile: Tile) -> _Candidate:
            changed = with_tiles(kernels, {key: tile})
            return _Candidate(tile, dict.fromkeys(self.calls_by_key[key], changed))

        current = look_up(key, kernels.tiles)
        values_by_setting = alternatives(key, current)
        candidates = {CURRENT: candidate(current)}
        for setting, values in values_by_setting.items():
            for value in values:
                candidates[f"{setting}={value}"] = candidate(replace(current, **{setting: value}))
        seconds = self._time_candidates(key, candidates)

        best_values = {}
        for setting, values in values_by_setting.items():
            best = _fastest_first(seconds, [f"{setting}={value}" for value in values])[0]
            best_values[setting] = getattr(candidates[best].tile, setting)
        candidates["the best of each setting"] = candidate(replace(current, **best_values))
        self._keep_best(key, candidates)

    def _keep_best(self, key: str, candidates: Mapping[str, _Candidate]) -> bool:
        """Saves the fastest candidate that passes its check. Returns False if none does.

        A candidate is checked only when all faster ones have failed.
        """
        seconds = self._time_candidates(key, candidates)
        for name in _fastest_first(seconds, candidates):
            if seconds[name] == math.inf:
                continue
            if problem := self._find_problem(key, candidates[name]):
                log.info("%s: rejected %s, which %s", key, name, problem.partition("\n")[0])
                continue
            tile = candidates[name].tile
            with self._save_lock:
                self.kernels = with_tiles(self.kernels, {key: tile})
                self._save(key, tile)
            message = "%s: %.1f us with %s, from %.1f"
            log.info(message, key, 1e6 * seconds[name], name, 1e6 * seconds[CURRENT])
            return True
        return False

    def _find_problem(self, key: str, candidate: _Candidate) -> str | None:
        for call, kernels in candidate.kernels_by_call.items():
            self._measurements.start_check(kernels, call, self._priority(key))
        for call, kernels in candidate.kernels_by_call.items():
            if problem := self._measurements.wait_for_problem(kernels, call):
                return problem
        return None

    def _time_candidates(self, key: str, candidates: Mapping[str, _Candidate]) -> dict[str, float]:
        """Returns each candidate's seconds in all steps together.

        The time is infinite for one that cannot run, or that was not reached by the deadline.
        """
        for candidate in candidates.values():
            for call, kernels in candidate.kernels_by_call.items():
                self._measurements.start_timing(kernels, call, self._priority(key))
        counts = self.calls_by_key[key]
        seconds = dict.fromkeys(candidates, math.inf)
        for name, candidate in candidates.items():
            try:
                seconds[name] = sum(
                    counts[call] * self._measurements.wait_for_seconds(kernels, call)
                    for call, kernels in candidate.kernels_by_call.items()
                )
            except JobFailed as error:
                log.debug("%s: %s cannot run: %s", key, name, error)
            except OutOfTime:
                if name == CURRENT:  # there is nothing to compare the others with
                    raise
        return seconds

    def _priority(self, key: str) -> int:
        return list(self.calls_by_key).index(key)


def tunable_routes(key: str) -> dict[str, Tile]:
    """Returns the key's routes, and a combination of two of them.

    Experts ignore `gemm`, so dense matrices may take that route while the experts of the same key
    take `int8`.
    """
    tiles = routes(key)
    if "gemm" in tiles and "int8" in tiles:
        tiles["gemm and int8"] = replace(tiles["int8"], gemm=True)
    return tiles


def with_route(kernels: Kernels, call: OpCall, route: str) -> Kernels:
    """Sets every key of the call to that route, if the key has it.

    If only one key were changed, a fault under another would fail all of its routes.
    """
    routes_by_key = {key: tunable_routes(key) for key in summarize(kernels, call).tile_keys}
    changed = {key: tiles[route] for key, tiles in routes_by_key.items() if route in tiles}
    return with_tiles(kernels, changed)


def _fastest_first(seconds: Mapping[str, float], names: Iterable[str]) -> list[str]:
    """Sorts those candidates and the current one, which precedes any that is not clearly faster."""
    favoured = {**seconds, CURRENT: seconds[CURRENT] * _NOISE_MARGIN}
    return sorted(dict.fromkeys([CURRENT, *names]), key=lambda name: favoured[name])
