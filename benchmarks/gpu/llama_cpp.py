"""Times llama.cpp on the same card and file, with flash attention and 2,048 tokens in a batch."""

import json
import subprocess
import time

from benchmarks.gpu.cases import row_name
from benchmarks.gpu.report import CASES
from llmdeploy.runner.workers import JobFailed, OutOfTime

LLAMA_CPP = "llama.cpp"
_COMMON_OPTIONS = {"-ngl": 999, "-fa": "on", "-b": 2048, "-ub": 2048}
_SPARE_CONTEXT = 256  # tokens for each stream


def time_llama_cpp(folder, model, case, *, report, deadline):
    """Adds a row for llama.cpp, and adds to each of our rows of that case its speed-up."""
    measure = _time_one_stream if case.streams == 1 else _time_several_streams
    prefill, decode = measure(folder, model.file, case, deadline)
    prefix = row_name(model, case, variant_name="")
    rows = {
        name: {"x llama.cpp": f"{cells['prefill'] / prefill:.2f} / {cells['decode'] / decode:.2f}"}
        for name, cells in report.tables[CASES].items()
        if name.startswith(prefix)
    }
    rows[prefix + LLAMA_CPP] = {"prefill": prefill, "decode": decode}
    report.add_rows(CASES, rows)


def _time_one_stream(folder, file, case, deadline):
    repeats = 1 if case.depth else 3

    def tokens_per_second(prompt, gen, depth):
        options = {"-p": prompt, "-n": gen, "-d": depth, "-r": repeats, "-o": "jsonl"}
        (row,) = _run(folder / "llama-bench", file, options, deadline)
        return row["avg_ts"]

    prefill = tokens_per_second(prompt=case.prompt, gen=0, depth=case.depth)
    # As in `llmdeploy bench`, decoding follows the prompt.
    decode = tokens_per_second(prompt=0, gen=case.gen, depth=case.depth + case.prompt)
    return prefill, decode


def _time_several_streams(folder, file, case, deadline):
    options = {
        "-c": case.streams * (case.context + _SPARE_CONTEXT),
        "-npp": case.depth + case.prompt,
        "-ntg": case.gen,
        "-npl": case.streams,
        "--output-format": "jsonl",
    }
    (row,) = _run(folder / "llama-batched-bench", file, options, deadline)
    return row["speed_pp"], row["speed_tg"]


def _run(program, file, options, deadline):
    """Returns the lines of JSON that the program prints."""
    command = [str(program), "-m", str(file)]
    for flag, value in (_COMMON_OPTIONS | options).items():
        command += [flag, str(value)]
    seconds_left = deadline - time.monotonic()
    if seconds_left <= 0:
        raise OutOfTime("no time was left")
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds_left)
    except subprocess.TimeoutExpired:
        raise OutOfTime("the time ran out") from None
    if done.returncode:
        raise JobFailed(
            f"{program.name} ended with status {done.returncode}\n{done.stderr[-3000:]}"
        )
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
