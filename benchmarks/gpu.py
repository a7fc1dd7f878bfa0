"""Checks every GPU kernel on this machine's card, then prints the headline table.

    python -m benchmarks.gpu [--profile PROFILE] [--only NAME ...]

It needs no network: the models are headers with random weights.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.kit import make_gguf
from tests.kit.processes import ROOT, environment, run

# For each run of `bench`: the model, the kernels, and the depths and streams that it sweeps.
RUNS = {
    "gpt-oss-20b": ("gpt-oss-20b", "auto", "0", "1,2,32"),
    "gpt-oss-20b-deep": ("gpt-oss-20b", "auto", "32k", "1"),
    "llama-3-8b": ("llama-3-8b", "auto", "0", "1"),
    "gpt-oss-120b": ("gpt-oss-120b", "auto", "0", "1"),
    "llama-3-8b-xla": ("llama-3-8b", "xla", "0", "1"),
}
# By run and streams: llama.cpp's published prefill and decode on a Hopper card, then our targets.
GOALS = {
    ("gpt-oss-20b", 1): ("9,682 / 323", "20,000 / 650"),
    ("gpt-oss-20b", 2): ("- / 209", "- / 1,000"),
    ("gpt-oss-20b", 32): ("- / 1,604", "- / 4,000"),
    ("gpt-oss-20b-deep", 1): ("4,530 / 257", "12,000 / 520"),
    ("llama-3-8b", 1): ("11,000 / 280", "22,000 / 700"),
    ("gpt-oss-120b", 1): ("5,393 / 209", "11,000 / 420"),
    ("llama-3-8b-xla", 1): ("-", "half the bandwidth"),
}


def check_kernels():
    """Each file of tests in a process of its own, all at once: the time goes into compiling."""
    env = environment(LLMDEPLOY_TEST_GPU="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    files = [f"tests/gpu/test_{name}.py" for name in ("matmul", "attention", "models")]
    jobs = [
        subprocess.Popen(
            [sys.executable, "-m", "pytest", "-q", file], cwd=ROOT, env=env, stdout=sys.stderr
        )
        for file in files
    ]
    return not any([job.wait() for job in jobs])  # noqa: C419  (waits for all)


def time_run(name, profile, folder):
    model, kernels, depths, streams = RUNS[name]
    make_gguf.write(model, header := folder / f"{model}.gguf")
    recipe = {"model": {"source": str(header), "weights": "random"}, "kernels": kernels}
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    sweep = ["--prompt", "2048", "--gen", "128", "--depth", depths, "--streams", streams]
    done = run("bench", path, "--set", f"profile={profile}", *sweep, "--json")
    if done.returncode:
        print(f"| {name} | {done.stderr.splitlines()[-1]} |", flush=True)
    for row in json.loads(done.stdout or "[]"):
        measured = f"{row['prefill_tps']:,.0f} / {row['decode_tps']:,.0f}"
        traffic = f"{row['decode_gbps']:,.0f} ({row['decode_roofline']:.0%})"
        cells = [name, str(row["streams"]), measured, traffic, *GOALS[name, row["streams"]]]
        print(f"| {' | '.join(cells)} |", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="auto")
    parser.add_argument("--only", nargs="+", choices=["check", *RUNS], default=["check", *RUNS])
    args = parser.parse_args()
    if "[gpus.0]" not in (shown := run("profile", "show", args.profile)).stdout:
        sys.exit(shown.stderr or "this needs a GPU, and llmdeploy's extra for it")
    if "check" in args.only and not check_kernels():
        sys.exit("a kernel is wrong on this card, so nothing was timed")
    print(
        "| Case | Streams | Prefill / decode | GB/s | llama.cpp, published | Target |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        passed = [time_run(name, args.profile, Path(scratch)) for name in RUNS if name in args.only]
    sys.exit(not all(passed))
