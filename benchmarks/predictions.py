"""Measured speed beside the prediction and the memory bandwidth; prints a Markdown table.

    python -m benchmarks.predictions MODEL.gguf ... [--prompt N] [--gen N] [--depth N]
        [--streams N] [--rounds N]

A shared machine's bandwidth drifts, so each round probes the CPU again, as `profile probe` does.
Each figure is the median of the rounds.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import llmdeploy
from benchmarks.markdown import print_header, print_row
from llmdeploy.bench.measure import Case, measure_case
from llmdeploy.planner.speed import StepCosts
from llmdeploy.spec.profile import Host
from llmdeploy.tune.probe import measure_host

PROBE_SECONDS = 0.15


class Figures(NamedTuple):
    prefill_tps: float
    prefill_error: float  # by what share the prediction is too high
    decode_tps: float
    decode_error: float
    bandwidth_share: float  # how much of the probed memory bandwidth decoding uses


def measure_round(llm, case):
    profile = llm.plan.profile
    probed = measure_host(profile.host, PROBE_SECONDS)
    host = Host.model_validate(profile.as_data()["host"] | probed)
    plan = llm.plan.model_copy(update={"profile": profile.model_copy(update={"host": host})})
    predicted = StepCosts(plan).speed(**vars(case))
    measured = measure_case(llm, case, repeat=1)
    return Figures(
        prefill_tps=measured.prefill_tps,
        prefill_error=predicted.prefill_tps / measured.prefill_tps - 1,
        decode_tps=measured.decode_tps,
        decode_error=predicted.decode_tps / measured.decode_tps - 1,
        bandwidth_share=measured.decode_gbps * 1e9 / host.bandwidth.value,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--gen", type=int, default=32)
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    case = Case(prompt=args.prompt, gen=args.gen, depth=args.depth, streams=args.streams)
    serving = {"context": case.context, "parallel": case.streams}

    print_header("Model", "Prefill", "Predicted", "Decode", "Predicted", "Bandwidth")
    for path in args.models:
        recipe = {"model": {"source": path}, "profile": "cpu", "serving": serving}
        with llmdeploy.load(recipe) as llm:
            rounds = [measure_round(llm, case) for _ in range(args.rounds)]
        medians = Figures(*map(statistics.median, zip(*rounds, strict=True)))
        print_row(
            path.stem,
            f"{medians.prefill_tps:,.1f}",
            f"{medians.prefill_error:+.0%}",
            f"{medians.decode_tps:.1f}",
            f"{medians.decode_error:+.0%}",
            f"{medians.bandwidth_share:.0%}",
        )


if __name__ == "__main__":
    main()
