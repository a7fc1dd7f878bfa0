"""Checks, tunes and times the GPU kernels and whole models on this machine's card.

    python -m benchmarks.gpu [--out FOLDER] [--llama-cpp FOLDER] [--seconds N]

It needs no network: the models have real shapes and types, and random weights. It goes on after any
failure, and rewrites report.md, results.json, failures.log and tuned.toml as results come in.
"""

import argparse
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"  # only the workers open the card
# Without this flag, the profiler would turn CUDA graphs off.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_enable_command_buffers_during_profiling=true"
)

from benchmarks.gpu.models import TARGETS, prepare_models  # noqa: E402
from benchmarks.gpu.report import CASES, FAILURES, MODELS, SERVING, Report  # noqa: E402
from benchmarks.gpu.run import STAGES, BenchmarkRun  # noqa: E402
from llmdeploy.bench.measure import Case  # noqa: E402
from llmdeploy.errors import LlmdeployError  # noqa: E402
from llmdeploy.progress import log  # noqa: E402
from llmdeploy.runner.machine_check import check_machine  # noqa: E402
from pallas_kernels.formats import FORMATS  # noqa: E402

_MAX_PRINTED_FAILURES = 15


def case(text):
    """Parses one of --cases. argparse quotes this function's name if that fails."""
    return Case(*map(int, text.split(",")))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="the folder for the results")
    add("--llama-cpp", type=Path, help="the folder with llama-bench and llama-batched-bench")
    add("--seconds", type=float, default=560, help="it ends within this time")
    add("--profile", default="auto", help="an earlier tuned.toml continues that search")
    add("--only", nargs="+", choices=STAGES, default=STAGES, help="these stages")
    add("--models", nargs="+", default=list(TARGETS), help="names of the test kit, or GGUF files")
    add("--cases", nargs="+", type=case, metavar="PROMPT,GEN,DEPTH,STREAMS", help="for all models")
    add("--types", nargs="+", choices=FORMATS, metavar="TYPE", help="for the stage `types`")
    add("--files", type=Path, help="a folder that keeps the models' files for another run")
    args = parser.parse_args()
    if not args.llama_cpp:
        args.only = [stage for stage in args.only if stage != "peer"]
    return args


def main(args, model_folder):
    """Returns the exit status: 1 if anything has failed, or else 0."""
    for folder in (args.out, model_folder):
        folder.mkdir(parents=True, exist_ok=True)
    report = Report(args.out.resolve())
    log.addHandler(logging.FileHandler(args.out / "tuning.log", "w"))
    log.setLevel(logging.DEBUG)
    models = prepare_models(
        args.models, cases=args.cases, profile=args.profile, folder=model_folder.resolve()
    )
    plan = models[0].plan()
    check_machine(plan)
    report.add_rows("Machine", {plan.profile.gpus[0].name: {"host": plan.profile.host.name}})
    try:
        BenchmarkRun(args, report).run_stages(models)
    finally:
        print(report.markdown(FAILURES, max_rows=_MAX_PRINTED_FAILURES), flush=True)
        for table in (MODELS, SERVING, CASES):
            print(report.markdown(table), flush=True)
    return 1 if report.tables[FAILURES] else 0


if __name__ == "__main__":
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            status = main(arguments, arguments.files or Path(scratch))
        except (LlmdeployError, OSError, KeyboardInterrupt, SystemExit) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 2
    # This does not wait for a worker that is still writing a model's file. It ends with us.
    os._exit(status)
