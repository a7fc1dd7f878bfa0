"""Measured speed beside the prediction and the memory bandwidth; prints a Markdown table.

    python -m benchmarks.predictions MODEL.gguf ... [--prompt N] [--gen N] [--depth N]
        [--streams N] [--rounds N]

A shared machine's bandwidth drifts, so each round probes the CPU again, as `profile probe` does.
Each figure is the median of the rounds.
"""

import argparse
import statistics
from pathlib import Path

import llmdeploy
from llmdeploy.bench.measure import Case, measure
from llmdeploy.planner.speed import StepCosts
from llmdeploy.spec.profile import Host
from llmdeploy.tune.probe import measure_host


def one_round(llm, case):
    profile = llm.plan.profile
    host = Host.model_validate(profile.as_data()["host"] | measure_host(profile.host, 0.15))
    probed = llm.plan.model_copy(update={"profile": profile.model_copy(update={"host": host})})
    predicted, row = StepCosts(probed).speed(**vars(case)), measure(llm, case, 1)
    return (
        row.prefill_tps,
        predicted.prefill_tps / row.prefill_tps - 1,
        row.decode_tps,
        predicted.decode_tps / row.decode_tps - 1,
        row.decode_gbps * 1e9 / host.bandwidth.value,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    for option, default in {
        "prompt": 256,
        "gen": 32,
        "depth": 0,
        "streams": 1,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args = parser.parse_args()
    case = Case(args.prompt, args.gen, args.depth, args.streams)
    print("| Model | Prefill | Predicted | Decode | Predicted | Bandwidth |\n" + "|---" * 6 + "|")
    for path in args.models:
        serving = {"context": case.context, "parallel": case.streams}
        with llmdeploy.load({"model": {"source": path}, "profile": "cpu", "serving": serving}) as m:
            rounds = [one_round(m, case) for _ in range(args.rounds)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print("| {} | {:,.1f} | {:+.0%} | {:.1f} | {:+.0%} | {:.0%} |".format(path.stem, *medians))
