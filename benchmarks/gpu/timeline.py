"""Each kernel's time inside a real step, from the profiler."""

import tempfile
from collections import defaultdict
from pathlib import Path

import jax

from llmdeploy.runner.kernel_check.calls import step_calls
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.tune.work import work_of

_STEPS = 3


def traced_kernels(run_step):
    """(start, duration, name) in nanoseconds, for the last of a few steps."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_STEPS):
                run_step().block_until_ready()
        (path,) = Path(folder).rglob("*.xplane.pb")
        events = gpu_events(jax.profiler.ProfileData.from_file(str(path)))
    return events[len(events) - len(events) // _STEPS :]


def gpu_events(data):
    planes = (plane for plane in data.planes if "GPU" in plane.name)
    streams = (line for plane in planes for line in plane.lines if "Stream" in line.name)
    return sorted((e.start_ns, e.duration_ns, e.name) for line in streams for e in line.events)


def kernel_table(plan, shape, events):
    """The nth kernel of a name is the step's nth launch of that name, which tells what it reads.

    With dependent launch kernels overlap, so each is charged from the end of the one before.
    """
    expected = defaultdict(list)
    for call in step_calls(plan, shape):
        launches = outline(plan.kernels, call).launches
        words = sum(launch.weight_words for launch in launches)
        for number, launch in enumerate(launches, 1):
            share = launch.weight_words / words if words else float(number == len(launches))
            expected[launch.name].append((f"{launch.name}, {number} in {call}", call, share))
    totals, end = defaultdict(lambda: defaultdict(float)), None
    for start, duration, name in events:
        own = expected[name.partition("_mosaic")[0]]
        label, call, share = own.pop(0) if own else (name.rstrip("0123456789_.")[:60], None, 0)
        end = start if end is None else end
        total = totals[label]
        total["count"] += 1
        total["idle"] += max(0, start - end) / 1e9
        total["seconds"] += max(0, start + duration - max(start, end)) / 1e9
        end = max(end, start + duration)
        if share:
            work = work_of(call)
            total["bytes"] += share * work.bytes
            if not label.startswith("dequantize"):  # XLA's GEMM does that call's arithmetic
                total["least"] += share * work.least_seconds(plan.profile)
    ordered = sorted(totals.items(), key=lambda item: -item[1]["seconds"])
    return {label: _cells(total) for label, total in ordered}


def _cells(total):
    seconds = max(total["seconds"], 1e-9)
    return {
        "count": int(total["count"]),
        "us each": 1e6 * seconds / total["count"],
        "us in all": 1e6 * seconds,
        "idle us before": 1e6 * total["idle"],
        "GB/s": total["bytes"] / seconds / 1e9 or None,
        "% of limit": 100 * total["least"] / seconds or None,
    }
