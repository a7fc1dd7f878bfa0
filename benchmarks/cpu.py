"""llmdeploy beside llama.cpp and ik_llama.cpp on the CPU; prints a Markdown table.

    python -m benchmarks.cpu MODEL.gguf ... --peer-python PYTHON [--ik PROGRAM] [--prompt N ...]
        [--depth N ...] [--streams N ...] [--cache TYPE] [--through bench python http] [--rounds N]

PYTHON has a natively built llama-cpp-python, and PROGRAM is ik_llama.cpp's llama-batched-bench. The
contestants take turns, since a shared machine's memory bandwidth drifts, and each figure is the
median of the rounds.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import llmdeploy
from benchmarks.markdown import print_header, print_row
from llmdeploy.bench.measure import Case
from llmdeploy.llm.options import Options
from llmdeploy.spec.machine import usable_threads
from llmdeploy.text.prompt_processor import Prompt
from tests.kit.processes import run, server

LLAMA_CPP_SCRIPT = Path(__file__).with_name("llama_cpp_peer.py")
# These are columns of the table that llama-batched-bench prints.
IK_PREFILL_SECONDS_COLUMN = 5
IK_DECODE_TPS_COLUMN = 8
SAME_STEP_SECONDS = 1e-3  # tokens that arrive so close together come from the same step


class Speeds(NamedTuple):
    """Tokens a second, over all streams."""

    prefill: float
    decode: float


def case_flags(case):
    return [f"--{name}={value}" for name, value in vars(case).items()] + ["--repeat=1"]


def time_llama_cpp(args, model, recipe, case):
    flags = [*case_flags(case), f"--cache={args.cache}"]
    command = [args.peer_python, LLAMA_CPP_SCRIPT, model, *flags]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return Speeds(result["prefill_tps"], result["decode_tps"])


def time_ik_llama_cpp(args, model, recipe, case):
    """It cannot time a prefill at depth, so that is taken as the difference between two runs."""
    lengths = [length for length in (case.depth, case.depth + case.prompt) if length]
    flags = (
        f"-c {case.streams * (case.context + 256)} -ntg {case.gen} -npl {case.streams} -rtr "
        f"-npp {','.join(map(str, lengths))} -t {usable_threads()} "
        f"-ctk {args.cache} -ctv {args.cache}"
    )
    command = [args.ik.absolute(), "-m", model.absolute(), *flags.split()]
    folder = recipe.parent  # it leaves a log where it runs
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    lines = (result.stdout + result.stderr).splitlines()
    rows = [line.split("|") for line in lines if re.match(r"\| +\d+ \|", line)]
    prefill_seconds = float(rows[-1][IK_PREFILL_SECONDS_COLUMN])
    if case.depth:
        prefill_seconds -= float(rows[0][IK_PREFILL_SECONDS_COLUMN])
    return Speeds(
        prefill=case.prompt * case.streams / prefill_seconds,
        decode=float(rows[-1][IK_DECODE_TPS_COLUMN]),
    )


def time_bench_command(args, model, recipe, case):
    (result,) = json.loads(run("bench", recipe, *case_flags(case), "--json").stdout)
    return Speeds(result["prefill_tps"], result["decode_tps"])


def time_streams(generate, case):
    """`generate(prompts, max_tokens)` returns, for each prompt, when each of its tokens arrived.

    Prefill lasts until every stream has a token, and decode from there until one has all.
    """
    generate([[5] * 4], 2)  # warms up
    prompts = [random.choices(range(256), k=case.depth + case.prompt) for _ in range(case.streams)]
    if case.depth:  # fills the prefix cache
        generate([prompt[: case.depth] for prompt in prompts], 1)
    start = time.perf_counter()
    streams = generate(prompts, case.gen + 1)
    decode_start = max(arrivals[0] for arrivals in streams)
    decode_end = min(arrivals[-1] for arrivals in streams)
    num_decoded = sum(
        decode_start + SAME_STEP_SECONDS < arrival <= decode_end + SAME_STEP_SECONDS
        for arrivals in streams
        for arrival in arrivals[1:]
    )
    return Speeds(
        prefill=case.streams * case.prompt / (decode_start - start),
        decode=num_decoded / (decode_end - decode_start),
    )


def time_python_api(args, model, recipe, case):
    with llmdeploy.load(recipe) as llm, ThreadPoolExecutor(case.streams) as clients:

        def arrival_times(prompt, max_tokens):
            options = Options(max_tokens=max_tokens, ignore_eos=True)
            return [time.perf_counter() for _ in llm.stream(Prompt(prompt), options)]

        def generate(prompts, max_tokens):
            return list(clients.map(partial(arrival_times, max_tokens=max_tokens), prompts))

        return time_streams(generate, case)


def time_http(args, model, recipe, case):
    """The client shares the server's cores, so it only notes when each event arrives."""
    with server(recipe) as process:
        address = urlsplit(process.url)

        async def arrival_times(prompt, max_tokens):
            body = json.dumps(
                {"prompt": prompt, "n_predict": max_tokens, "stream": True, "ignore_eos": True}
            )
            headers = f"Host: localhost\r\nContent-Length: {len(body)}\r\n"
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.write(f"POST /completion HTTP/1.0\r\n{headers}\r\n{body}".encode())
            times = [time.perf_counter() async for line in reader if line.startswith(b"data:")]
            writer.close()
            return times[:max_tokens]

        async def generate(prompts, max_tokens):
            return await asyncio.gather(*(arrival_times(prompt, max_tokens) for prompt in prompts))

        return time_streams(lambda *arguments: asyncio.run(generate(*arguments)), case)


# These are the ways to run llmdeploy that `--through` chooses from.
INTERFACES = {"bench": time_bench_command, "python": time_python_api, "http": time_http}


def compare(args, peers, interfaces, model, case):
    """Prints a row for prefill and one for decode, with our ratio to each peer."""
    recipe = {
        "model": {"source": str(model.absolute())},
        "quantization": {"kv_cache": args.cache},
        "profile": "cpu",
        "serving": {"context": case.context + 8, "parallel": case.streams},
    }
    contestants = peers | interfaces
    results = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as folder:
        recipe_path = Path(folder, "recipe.yaml")
        recipe_path.write_text(json.dumps(recipe))
        for _ in range(args.rounds):
            for name, time_contestant in contestants.items():
                results[name].append(time_contestant(args, model, recipe_path, case))

    for phase in Speeds._fields:
        medians = {
            name: statistics.median(getattr(speeds, phase) for speeds in rounds)
            for name, rounds in results.items()
        }
        cells = [f"{medians[peer]:,.1f}" for peer in peers]
        for name in interfaces:
            ratios = ", ".join(f"{medians[name] / medians[peer]:.2f}x" for peer in peers)
            cells.append(f"{medians[name]:,.1f} ({ratios})")
        print_row(model.stem, case.prompt, case.depth, case.streams, phase, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--ik", type=Path)
    parser.add_argument("--prompt", type=int, nargs="+", default=[512])
    parser.add_argument("--depth", type=int, nargs="+", default=[0])
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--gen", type=int, default=64)
    parser.add_argument("--cache", default="f16")
    parser.add_argument("--through", nargs="+", choices=list(INTERFACES), default=["bench", "http"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    peers = {"llama_cpp": time_llama_cpp}
    if args.ik:
        peers["ik"] = time_ik_llama_cpp
    interfaces = {name: INTERFACES[name] for name in args.through}
    print_header("Model", "Prompt", "Depth", "Streams", "Phase", *peers, *interfaces)
    sweep = product(args.models, args.prompt, args.depth, args.streams)
    for model, prompt, depth, streams in sweep:
        case = Case(prompt=prompt, gen=args.gen, depth=depth, streams=streams)
        compare(args, peers, interfaces, model, case)


if __name__ == "__main__":
    main()
