"""Plans, benchmarks and profiles for a terminal, within 100 columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from llmdeploy.models.description import is_matrix, layer_of
from llmdeploy.planner.plan import Memory, Plan, format_bytes
from llmdeploy.planner.speed import PROMPT
from llmdeploy.spec.profile import Profile

if TYPE_CHECKING:
    from llmdeploy.bench import Row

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
        _console(stderr=True).print(message, soft_wrap=True)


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
    speed = plan.predicted
    console.print(
        f"Predicted for one stream and a prompt of {PROMPT}: prefill {speed.prefill_tps:,.0f} and "
        f"decode {speed.decode_tps:,.1f} tokens/s.\nDecode is bound by {speed.bottleneck}. "
        f"Assumed: {', '.join(speed.assumed)}."
    )


def _summary(plan: Plan) -> Table:
    model, kernels, capacity, serving = plan.model, plan.kernels, plan.capacity, plan.serving
    source = "/".join(filter(None, (plan.source.location, plan.source.file)))
    kinds = {
        "cpu": f"cpu: int8 matmul and paged attention for {kernels.target}, "
        f"{kernels.threads} threads",
        "pallas": f"pallas: Mosaic GPU matmul and paged attention for {kernels.target}",
        "xla": f"xla: the plain float32 reference, on {kernels.backend}",
    }
    where = f" on {serving.host}:{serving.port}" if serving.mode == "server" else ""
    table = _table("", "")
    for label, text in {
        "Recipe": plan.name,
        "Model": f"{model.architecture}, {len(model.layers)} layers, from {source}",
        "Profile": f"{plan.profile.name}: {plan.profile.description}".removesuffix(": "),
        "Kernels": kinds[kernels.family],
        "Serving": f"{serving.mode}{where}; context {capacity.context:,}, "
        f"{capacity.parallel} at once, {capacity.cache_type} cache of {capacity.cache_tokens:,}",
    }.items():
        table.add_row(Text(label, "bold"), text)
    return table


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
        for device, nbytes in tensor.bytes.items():
            kind = tensor.type if layer is None or is_matrix(name, tensor.shape) else ""
            cells.setdefault((part, device), {}).setdefault(layer, Counter())[kind] += nbytes
    table = _table("Layers", "Tensors", "Device", "Size", "Types", right=[3])
    for (part, device), layers in sorted(cells.items(), key=lambda c: (None not in c[1], c[0])):
        numbered = enumerate(sorted(layers, key=lambda layer: layer or 0))
        for _, run in groupby(numbered, key=lambda pair: (pair[1] or 0) - pair[0]):
            numbers = [layer for _, layer in run]
            sizes = sum((layers[layer] for layer in numbers), Counter[str]())
            ends = dict.fromkeys(str(n) for n in (numbers[0], numbers[-1]) if n is not None)
            types = ", ".join(kind for kind, _ in sizes.most_common() if kind)
            table.add_row("-".join(ends), part, device, format_bytes(sizes.total()), types)
    return table


def _part(name: str) -> str:
    if "_exps" in name:
        return "experts"
    return "attention" if ".attn_" in name or ".ssm_" in name else "feed-forward"


def show_bench(rows: Sequence[Row]) -> None:
    headings = (
        "prompt",
        "gen",
        "depth",
        "streams",
        "prefill tok/s",
        "roofline",
        "decode tok/s",
        "GB/s",
        "roofline",
    )
    table = _table(*headings, right=range(len(headings)))
    for row in rows:
        table.add_row(
            *map(str, (row.prompt, row.gen, row.depth, row.streams)),
            f"{row.prefill_tps:,.1f} ± {row.prefill_spread:.1f}",
            f"{row.prefill_roofline:.0%}",
            f"{row.decode_tps:,.1f} ± {row.decode_spread:.1f}",
            f"{row.decode_gbps:,.1f}",
            f"{row.decode_roofline:.0%}",
        )
    _console().print(table)


def show_profiles(profiles: Sequence[Profile]) -> None:
    table = _table("Name", "Kernels", "Memory", "Description", right=[2])
    for profile in profiles:
        memory = (profile.gpu or profile.host).memory.value
        table.add_row(profile.name, profile.best_kernels, format_bytes(memory), profile.description)
    _console().print(table)
