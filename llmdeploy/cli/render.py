"""Plans, benchmarks and profiles for a terminal, within 100 columns."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from llmdeploy.arch.config import block_of, is_matrix, layer_of
from llmdeploy.planner.speed import PROMPT
from llmdeploy.plans.plan import CPU, Kernels, Memory, Plan, Prediction, format_bytes
from llmdeploy.spec.profile import Profile
from pallas_kernels.gemm.sizes import operand_type

if TYPE_CHECKING:
    from llmdeploy.bench.measure import Row, TaskRow

_WIDTH, _BAR = 100, 56
_PARTS = {
    "weights": ("█", "blue"),
    "cache": ("▓", "green"),
    "scratch": ("▒", "yellow"),
    "reserve": ("░", "magenta"),
}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
    return console


def _table(*headings: str, right: Sequence[int] = ()) -> Table:
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="right" if i in right else "left", overflow="fold")
    return table


def show_message(message: str, *, prominent: bool) -> None:
    if prominent:
        _console(stderr=True).print(Panel(Text(message, "bold"), border_style="yellow"))
    else:
        print(message, file=sys.stderr, flush=True)


def show_plan(plan: Plan) -> None:
    console = _console()
    console.print(_summary(plan), "", sep="\n")
    for device, pool in plan.memory.items():
        legend = (
            Text.assemble(_PARTS[p], f" {p} {format_bytes(n)}")
            for p in _PARTS
            if (n := getattr(pool, p))
        )
        console.print(
            f"{device:<6}",
            _bar(pool),
            f"{format_bytes(pool.total)} of {format_bytes(pool.capacity)}",
        )
        console.print(" " * 6, Text("   ").join(legend))
    console.print("", _tensors(plan), "", sep="\n")
    if plan.rules:
        console.print(_rules(plan), "", sep="\n")
    console.print(_speeds(plan.predicted))
    assumed = ", ".join(plan.predicted.assumed) or "nothing"
    console.print(f"Predicted for prompts of {PROMPT} tokens. Assumed: {assumed}.")


def _rules(plan: Plan) -> Table:
    table = _table("Rule", "To", "Tensors", "Size", right=[2, 3])
    for rule in plan.rules:
        table.add_row(rule.rule, rule.to, str(rule.tensors), format_bytes(rule.bytes))
    return table


def _speeds(predicted: Prediction) -> Table:
    headings = "Depth", "Streams", "Prefill tokens/s", "bound by", "Decode tokens/s", "bound by"
    table = _table(*headings, right=[0, 1, 2, 4])
    for speed in (predicted, *predicted.others):
        prefill, decode = f"{speed.prefill_tps:,.0f}", f"{speed.decode_tps:,.1f}"
        table.add_row(
            f"{speed.depth:,}",
            str(speed.streams),
            prefill,
            speed.prefill_bottleneck,
            decode,
            speed.bottleneck,
        )
    return table


def _summary(plan: Plan) -> Table:
    model, capacity, serving, projector = plan.model, plan.capacity, plan.serving, plan.projector
    source = "/".join(filter(None, (plan.source.location, plan.source.file)))
    used = [plan.kernels] + [plan.cpu_kernels] * (CPU in plan.sites and plan.kernels.backend != CPU)
    where = f" on {serving.host}:{serving.port}" if serving.mode == "server" else ""
    table = _table("", "")
    for label, text in {
        "Recipe": plan.name,
        "Model": f"{model.architecture}, {len(model.layers)} layers, from {source}",
        "Profile": f"{plan.profile.name}: {plan.profile.description}".removesuffix(": "),
        "Kernels": "\n".join(map(_kernels, used)),
        "Ever run": f"{plan.profile.ever_run}, on such hardware"
        * (plan.kernels.family == plan.profile.best_kernels),
        "Images": projector
        and f"on {projector.site}, up to {projector.vision.max_image_tokens:,} tokens each",
        "Split": plan.split,
        "Guessing": plan.speculation
        and f"{plan.speculation}, up to {capacity.draft_tokens} tokens a step",
        "Serving": f"{serving.mode}{where}; context {capacity.context:,}, "
        f"{capacity.parallel} at once, {capacity.cache_type} cache of {capacity.cache_tokens:,}",
    }.items():
        if text:
            table.add_row(Text(label, "bold"), text)
    return table


def _kernels(kernels: Kernels) -> str:
    kinds = {
        "cpu": f"int8 matmul and paged attention for {kernels.target}, {kernels.threads} threads",
        "pallas": f"Mosaic GPU matmul and paged attention for {kernels.target}",
        "gemm": f"fused decode, and the vendor's GEMM in {operand_type(kernels.target)}",
        "xla": f"the plain float32 reference, on {kernels.backend}",
    }
    emulated = "; the GPUs are emulated" * (kernels.backend == "emulated")
    return f"{kernels.family}: {kinds[kernels.family]}{emulated}"


def _bar(pool: Memory) -> Text:
    bar, used, scale = Text(), 0, _BAR / max(pool.capacity, pool.total)
    for part, (mark, colour) in _PARTS.items():
        used += getattr(pool, part)
        bar.append(
            mark * (round(used * scale) - len(bar)), "red" if used > pool.capacity else colour
        )
    return bar.append("·" * (_BAR - len(bar)), "dim")


def _tensors(plan: Plan) -> Table:
    """One row for each run of layers that put the same part on the same device."""
    cells: dict[tuple[str, str], dict[int | None, Counter[str]]] = {}
    for name, tensor in plan.tensors.items():
        layer = layer_of(name)
        part = name.removesuffix(".weight") if layer is None else _part(name)
        if tensor.bytes and (is_matrix(name, tensor.shape) or layer is None):
            sizes = cells.setdefault((part, tensor.place), {}).setdefault(layer, Counter())
            sizes[tensor.type] += sum(tensor.bytes.values())
    table = _table("Layers", "Matrices", "Place", "Size", "Types", right=[3])
    for (part, device), layers in sorted(cells.items(), key=lambda c: (None not in c[1], c[0])):
        numbered = enumerate(sorted(layers, key=lambda layer: layer or 0))
        for _, run in groupby(numbered, key=lambda pair: (pair[1] or 0) - pair[0]):
            numbers = [layer for _, layer in run]
            sizes = sum((layers[layer] for layer in numbers), Counter[str]())
            ends = dict.fromkeys(str(n) for n in (numbers[0], numbers[-1]) if n is not None)
            types = ", ".join(kind for kind, _ in sizes.most_common())
            table.add_row("-".join(ends), part, device, format_bytes(sizes.total()), types)
    return table


def _part(name: str) -> str:
    return {"mixer": "attention", "dense": "feed-forward", "experts": "experts"}[block_of(name)]


def show_bench(rows: Sequence[Row]) -> None:
    speeds = "prefill tok/s", "predicted", "peak", "decode tok/s", "predicted", "GB/s", "peak"
    headings = "prompt", "gen", "depth", "streams", *speeds
    table = _table(*headings, right=range(len(headings)))
    for row in rows:
        table.add_row(
            *map(str, (row.prompt, row.gen, row.depth, row.streams)),
            f"{row.prefill_tps:,.1f} ± {row.prefill_spread:.1f}",
            f"{row.predicted_prefill_tps:,.0f}",
            f"{row.prefill_roofline:.0%}",
            f"{row.decode_tps:,.1f} ± {row.decode_spread:.1f}",
            f"{row.predicted_decode_tps:,.1f}",
            f"{row.decode_gbps:,.1f}",
            f"{row.decode_roofline:.0%}",
        )
    _console().print(table)


def show_tasks(rows: Sequence[TaskRow]) -> None:
    headings = "task", "prompt", "gen", "plain tok/s", "speculating", "gain", "accepted", "guessed"
    table = _table(*headings, right=range(1, len(headings)))
    for row in rows:
        speeds = row.plain_decode_tps, row.decode_tps
        gain = f"{speeds[1] / max(speeds[0], 1e-9):.2f}x"
        shares = f"{row.acceptance:.0%}", f"{row.guessed:.0%}"
        table.add_row(
            row.task, str(row.prompt), str(row.gen), *(f"{n:,.1f}" for n in speeds), gain, *shares
        )
    if rows:
        _console().print("", table, sep="\n")


def show_status(rows: Sequence[dict[str, Any]]) -> None:
    table = _table("Name", "State", "PID", "Memory", "URL", right=[2, 3])
    for row in rows:
        memory = format_bytes(sum(row["memory"].values())) if row["pid"] else ""
        table.add_row(row["name"], row["state"], str(row["pid"] or ""), memory, row["url"] or "")
    _console().print(table if rows else "No deployments.")


def show_profiles(profiles: Sequence[Profile]) -> None:
    table = _table("Name", "Kernels", "Ever run", "Memory", "Description", right=[3])
    for profile in profiles:
        memory = format_bytes((profile.gpu or profile.host).memory.value)
        table.add_row(
            profile.name, profile.best_kernels, profile.ever_run, memory, profile.description
        )
    _console().print(table)
