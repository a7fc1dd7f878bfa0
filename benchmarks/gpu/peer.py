"""llama.cpp on the same card and file, with flash attention and the whole prompt in one batch."""

import json
import subprocess
import time

from benchmarks.gpu.cases import row_name
from benchmarks.gpu.report import CASES
from llmdeploy.runner.kernel_check.workers import JobFailed, OutOfTime

PEER = "llama.cpp"
_OPTIONS = ["-ngl", 999, "-fa", "on", "-b", 2048, "-ub", 2048]


def time_peer(folder, model, case, report, deadline):
    timed = _one_stream if case.streams == 1 else _several_streams
    prefill, decode = timed(folder, model.file, case, deadline)
    prefix = row_name(model, case, "")
    rows = {
        name: {"x llama.cpp": f"{cells['prefill'] / prefill:.2f} / {cells['decode'] / decode:.2f}"}
        for name, cells in report.tables[CASES].items()
        if name.startswith(prefix)
    }
    report.put(CASES, rows | {prefix + PEER: {"prefill": prefill, "decode": decode}})


def _one_stream(folder, file, case, deadline):
    """As in `llmdeploy bench`, decoding follows the prompt."""

    def speed(prompt, gen, depth):
        sizes = ["-p", prompt, "-n", gen, "-d", depth, "-r", 1 if case.depth else 3]
        (row,) = _run(folder / "llama-bench", file, [*sizes, "-o", "jsonl"], deadline)
        return row["avg_ts"]

    return speed(case.prompt, 0, case.depth), speed(0, case.gen, case.depth + case.prompt)


def _several_streams(folder, file, case, deadline):
    context = case.streams * (case.context + 256)
    sizes = [
        "-c",
        context,
        "-npp",
        case.depth + case.prompt,
        "-ntg",
        case.gen,
        "-npl",
        case.streams,
    ]
    options = [*sizes, "--output-format", "jsonl"]
    (row,) = _run(folder / "llama-batched-bench", file, options, deadline)
    return row["speed_pp"], row["speed_tg"]


def _run(program, file, options, deadline):
    command = list(map(str, [program, "-m", file, *_OPTIONS, *options]))
    if (left := deadline - time.monotonic()) <= 0:
        raise OutOfTime("no time was left")
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=left)
    except subprocess.TimeoutExpired:
        raise OutOfTime("the time ran out") from None
    if done.returncode:
        raise JobFailed(
            f"{program.name} ended with status {done.returncode}\n{done.stderr[-3000:]}"
        )
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
