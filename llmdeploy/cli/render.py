"""Prints messages, benchmarks, deployments and profiles for a terminal."""

import sys
from collections.abc import Sequence
from typing import Any

from rich.panel import Panel
from rich.text import Text

from llmdeploy.cli.terminal import console, plain_table
from llmdeploy.spec.profile import Profile
from llmdeploy.units import format_bytes
lazy from llmdeploy.bench.measure import Row, TaskRow


def show_message(message: str, *, prominent: bool) -> None:
    if prominent:
        console(stderr=True).print(Panel(Text(message, "bold"), border_style="yellow"))
    else:
        print(message, file=sys.stderr, flush=True)


def show_bench(rows: Sequence[Row]) -> None:
    speeds = "prefill tok/s", "predicted", "peak", "decode tok/s", "predicted", "GB/s", "peak"
    headings = "prompt", "gen", "depth", "streams", *speeds
    table = plain_table(*headings, right_aligned=range(len(headings)))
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
    console().print(table)


def show_tasks(rows: Sequence[TaskRow]) -> None:
    headings = "task", "prompt", "gen", "plain tok/s", "speculating", "gain", "accepted", "guessed"
    table = plain_table(*headings, right_aligned=range(1, len(headings)))
    for row in rows:
        gain = row.decode_tps / max(row.plain_decode_tps, 1e-9)
        table.add_row(
            row.task,
            str(row.prompt),
            str(row.gen),
            f"{row.plain_decode_tps:,.1f}",
            f"{row.decode_tps:,.1f}",
            f"{gain:.2f}x",
            f"{row.acceptance:.0%}",
            f"{row.guessed:.0%}",
        )
    if rows:
        console().print("", table, sep="\n")


def show_status(rows: Sequence[dict[str, Any]]) -> None:
    table = plain_table("Name", "State", "PID", "Memory", "URL", right_aligned=[2, 3])
    for row in rows:
        memory = format_bytes(sum(row["memory"].values())) if row["pid"] else ""
        table.add_row(row["name"], row["state"], str(row["pid"] or ""), memory, row["url"] or "")
    console().print(table if rows else "No deployments.")


def show_profiles(profiles: Sequence[Profile]) -> None:
    table = plain_table("Name", "Kernels", "Ever run", "Memory", "Description", right_aligned=[3])
    for profile in profiles:
        memory = format_bytes((profile.gpu or profile.host).memory.value)
        table.add_row(
            profile.name, profile.best_kernels, profile.ever_run, memory, profile.description
        )
    console().print(table)
