"""Checks and times every route of every kernel that some plans call, and of every weight type."""

from contextlib import suppress

import jax
import jax.numpy as jnp

from llmdeploy.runner.kernel_check.calls import Call
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.kernel_check.workers import JobFailed, OutOfTime
from llmdeploy.tune.search import CURRENT, all_routes, on_route
from llmdeploy.tune.work import work_of
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm


class Routes:
    """One table, with a row for each call and route."""

    def __init__(self, title, plan, uses, measurements, report):
        self._title, self._profile, self._uses = title, plan.profile, uses
        self._measurements, self._report = measurements, report
        self._rows = {}  # a name gives the call, its kernels and whether they are the current ones
        for call in uses:
            keys = outline(plan.kernels, call).keys
            names = dict.fromkeys(name for key in keys for name in all_routes(key))
            current, seen = outline(plan.kernels, call), set()
            for name in (*names, CURRENT):
                kernels = on_route(plan.kernels, call, name)
                own = outline(kernels, call)
                if own.launches not in seen or own == current and name != CURRENT:
                    seen.add(own.launches)
                    self._rows[self._free_name(call, name)] = call, kernels, own == current

    def check(self):
        def cells(name, call, kernels):
            if problem := self._measurements.problem(kernels, call):
                self._report.fail(name, problem)
            return {"check": "WRONG" if problem else "right"}

        self._fill(self._measurements.start_check, cells)

    def time(self):
        def cells(name, call, kernels):
            try:
                seconds = self._measurements.seconds(kernels, call)
            except JobFailed as error:
                self._report.fail(f"timing {name}", error)
                return {}
            work = work_of(call)
            return {
                "us": 1e6 * seconds,
                "GB/s": work.bytes / seconds / 1e9,
                "TFLOP/s": work.operations / seconds / 1e12,
                "% of limit": 100 * work.least_seconds(self._profile) / seconds,
            }

        self._fill(self._measurements.start_timing, cells)

    def _fill(self, start, cells):
        """The current routes go first."""
        order = sorted(self._rows, key=lambda name: not self._rows[name][2])
        blank = {
            name: {
                "kernels": outline(kernels, call).kernel_names,
                "current": "yes" if is_current else "",
                "calls": self._uses[call],
            }
            for name, (call, kernels, is_current) in self._rows.items()
        }
        self._report.put(self._title, blank)
        for rank, name in enumerate(order):
            call, kernels, _ = self._rows[name]
            start(kernels, call, rank)
        reached = 0
        for name in order:
            with suppress(OutOfTime):
                self._report.put(self._title, {name: cells(name, *self._rows[name][:2])})
                reached += 1
        if reached < len(order):
            raise OutOfTime(f"{reached} of {len(order)} were reached")

    def _free_name(self, call, route):
        """Calls may differ in what their names leave out, such as a bias."""
        name = f"{call}: {route}"
        while name in self._rows:
            name += "'"
        return name


def calls_of_every_type(plan, types):
    """A square projection of the model's width, in decode and in the largest step."""
    width = max(256, plan.model.hidden_size - plan.model.hidden_size % 256)
    calls = {}
    for tokens in (1, plan.capacity.steps[-1].tokens):
        for name in types or FORMATS:
            layout = fragments(FORMATS[name])
            words = jax.ShapeDtypeStruct(packed_shape(layout, (width, width)), jnp.int32)
            x = jax.ShapeDtypeStruct((tokens, width), jnp.float32)
            arguments = {
                "x": x,
                "linears": [Linear(Matrix(words, layout, (width, width)))],
                "live": jax.ShapeDtypeStruct((2,), jnp.int32),
                "norm": RMSNorm(jax.ShapeDtypeStruct((width,), jnp.float32), 1e-5),
            }
            calls[Call.of("project", arguments)] = 1
    return calls
