"""Checks and times every route of every kernel that some plans call, and of every weight type."""

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.workers import JobFailed, OutOfTime
from llmdeploy.tune.roofline import minimum_work
from llmdeploy.tune.search import CURRENT, tunable_routes, with_route
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm

_LARGEST_BLOCK = 256  # weights; every format's block divides it


class _Row(NamedTuple):
    call: OpCall
    kernels: Kernels
    is_current: bool  # the plan would run the call with these settings


class RouteTable:
    """One table of the report, with a row for each call and route."""

    def __init__(self, title, *, plan, call_counts, measurements, report):
        self._title = title
        self._profile = plan.profile
        self._call_counts = call_counts
        self._measurements = measurements
        self._report = report
        self._rows = {}  # by name
        for call in call_counts:
            self._add_routes(plan.kernels, call)

    def _add_routes(self, plan_kernels, call):
        """Leaves out a route that launches the same as an earlier one, unless the plan uses it."""
        current = summarize(plan_kernels, call)
        routes = dict.fromkeys(route for key in current.tile_keys for route in tunable_routes(key))
        seen_launches = set()
        for route in (*routes, CURRENT):
            kernels = with_route(plan_kernels, call, route)
            summary = summarize(kernels, call)
            is_current = summary == current
            if summary.launches not in seen_launches or (is_current and route != CURRENT):
                seen_launches.add(summary.launches)
                self._rows[self._unused_name(call, route)] = _Row(call, kernels, is_current)

    def _unused_name(self, call, route):
        """Calls may differ in what their names leave out, such as a bias."""
        name = f"{call}: {route}"
        while name in self._rows:
            name += "'"
        return name

    def check(self):
        self._fill(self._measurements.start_check, self._check_cells)

    def time(self):
        self._fill(self._measurements.start_timing, self._timing_cells)

    def _check_cells(self, name, row):
        problem = self._measurements.wait_for_problem(row.kernels, row.call)
        if problem:
            self._report.add_failure(name, problem)
        return {"check": "WRONG" if problem else "right"}

    def _timing_cells(self, name, row):
        try:
            seconds = self._measurements.wait_for_seconds(row.kernels, row.call)
        except JobFailed as error:
            self._report.add_failure(f"timing {name}", error)
            return {}
        work = minimum_work(row.call)
        return {
            "us": 1e6 * seconds,
            "GB/s": work.bytes / seconds / 1e9,
            "TFLOP/s": work.flops / seconds / 1e12,
            "% of limit": 100 * work.roofline_seconds(self._profile) / seconds,
        }

    def _fill(self, start_job, wait_for_cells):
        """Measures every row, the current routes first, and reports each as it arrives."""
        first_columns = {
            name: {
                "kernels": summarize(row.kernels, row.call).kernel_names,
                "current": "yes" if row.is_current else "",
                "calls": self._call_counts[row.call],
            }
            for name, row in self._rows.items()
        }
        self._report.add_rows(self._title, first_columns)
        ordered = sorted(self._rows.items(), key=lambda item: not item[1].is_current)
        for priority, (_, row) in enumerate(ordered):
            start_job(row.kernels, row.call, priority)
        num_reached = 0
        for name, row in ordered:
            with suppress(OutOfTime):
                self._report.add_rows(self._title, {name: wait_for_cells(name, row)})
                num_reached += 1
        if num_reached < len(ordered):
            raise OutOfTime(f"{num_reached} of {len(ordered)} were reached")


def square_projections(plan, type_names):
    """Returns a projection of about the model's hidden size for each weight type, counted once.

    There is one for decoding and one for the largest step. No `type_names` means every type.
    """
    size = max(1, plan.model.hidden_size // _LARGEST_BLOCK) * _LARGEST_BLOCK
    call_counts = {}
    for num_tokens in (1, plan.capacity.steps[-1].tokens):
        for type_name in type_names or FORMATS:
            layout = fragments(FORMATS[type_name])
            words = jax.ShapeDtypeStruct(packed_shape(layout, (size, size)), jnp.int32)
            arguments = {
                "x": jax.ShapeDtypeStruct((num_tokens, size), jnp.float32),
                "linears": [Linear(Matrix(words, layout, (size, size)))],
                "live": jax.ShapeDtypeStruct((2,), jnp.int32),
                "norm": RMSNorm(jax.ShapeDtypeStruct((size,), jnp.float32), 1e-5),
            }
            call_counts[OpCall.create("project", arguments)] = 1
    return call_counts
