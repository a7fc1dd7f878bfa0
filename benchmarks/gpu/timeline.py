"""Measures each kernel's time inside a real step, with JAX's profiler."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import jax

from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.plan_calls import step_calls
from llmdeploy.tune.roofline import minimum_work

_PROFILED_STEPS = 3
_MAX_LABEL_CHARS = 60


@dataclass
class _Totals:
    """The sums over all launches that share a row of the table."""

    count: int = 0
    seconds: float = 0
    idle_seconds: float = 0  # before each launch
    bytes: float = 0
    roofline_seconds: float = 0


def profile_kernels(run_step):
    """Runs a few steps, and returns the `gpu_events` of the last."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_PROFILED_STEPS):
                run_step().block_until_ready()
        (path,) = Path(folder).rglob("*.xplane.pb")
        events = gpu_events(jax.profiler.ProfileData.from_file(str(path)))
    events_per_step = len(events) // _PROFILED_STEPS
    return events[len(events) - events_per_step :]


def gpu_events(profile):
    """Returns (start, duration, name) for each kernel of a profile, in order and in nanoseconds."""
    planes = (plane for plane in profile.planes if "GPU" in plane.name)
    streams = (line for plane in planes for line in plane.lines if "Stream" in line.name)
    events = (event for stream in streams for event in stream.events)
    return sorted((event.start_ns, event.duration_ns, event.name) for event in events)


def kernel_table(plan, shape, events):
    """Returns the report's rows for one step's events, the slowest first.

    The nth event of a name is the step's nth launch of that name, which tells what it reads. With
    dependent launch kernels overlap, so each is charged only from the end of the one before.
    """
    expected = _expected_launches(plan, shape)
    totals = defaultdict(_Totals)
    busy_until = events[0][0] if events else 0
    for start, duration, name in events:
        launches = expected[name.partition("_mosaic")[0]]
        if launches:
            label, call, share = launches.pop(0)
        else:  # it is one of XLA's own kernels, whose numbered names share a row
            label = name.rstrip("0123456789_.")[:_MAX_LABEL_CHARS]
            share = 0
        row = totals[label]
        row.count += 1
        row.idle_seconds += max(0, start - busy_until) / 1e9
        row.seconds += max(0, start + duration - max(start, busy_until)) / 1e9
        busy_until = max(busy_until, start + duration)
        if share:
            work = minimum_work(call)
            row.bytes += share * work.bytes
            if not label.startswith("dequantize"):  # XLA's GEMM does that call's arithmetic
                row.roofline_seconds += share * work.roofline_seconds(plan.profile)
    slowest_first = sorted(totals.items(), key=lambda item: -item[1].seconds)
    return {label: _cells(row) for label, row in slowest_first}


def _expected_launches(plan, shape):
    """Returns, for each kernel's name, its launches in order.

    A launch is a label, the call that it belongs to, and its share of that call's work. The work
    is shared by the weights that each launch reads. Without weights, the last launch does it all.
    """
    expected = defaultdict(list)
    for call in step_calls(plan, shape):
        launches = summarize(plan.kernels, call).launches
        weight_words = sum(launch.weight_words for launch in launches)
        for number, launch in enumerate(launches, 1):
            if weight_words:
                share = launch.weight_words / weight_words
            else:
                share = 1 if number == len(launches) else 0
            expected[launch.name].append((f"{launch.name}, {number} in {call}", call, share))
    return expected


def _cells(totals):
    seconds = max(totals.seconds, 1e-9)
    return {
        "count": totals.count,
        "us each": 1e6 * seconds / totals.count,
        "us in all": 1e6 * seconds,
        "idle us before": 1e6 * totals.idle_seconds,
        # None leaves the cell empty, for a kernel whose work is not known.
        "GB/s": totals.bytes / seconds / 1e9 or None,
        "% of limit": 100 * totals.roofline_seconds / seconds or None,
    }
