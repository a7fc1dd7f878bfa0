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
from itertools import product
from pathlib import Path

import llmdeploy
from llmdeploy.bench.measure import Case
from llmdeploy.llm.options import Options
from llmdeploy.spec.machine import usable_threads
from llmdeploy.text.prompting import Prompt
from tests.kit.processes import run, server

PEER = Path(__file__).with_name("llama_cpp_peer.py")


def flags(case):
    return [f"--{name}={value}" for name, value in vars(case).items()] + ["--repeat=1"]


def llama_cpp(args, model, recipe, case):
    command = [args.peer_python, PEER, model, *flags(case), f"--cache={args.cache}"]
    row = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return row["prefill_tps"], row["decode_tps"]


def ik(args, model, recipe, case):
    """At depth it cannot time the prompt alone, so that is the difference between two runs."""
    lengths = [n for n in (case.depth, case.depth + case.prompt) if n]
    options = f"-c {case.streams * (case.context + 256)} -ntg {case.gen} -npl {case.streams} -rtr"
    options += f" -npp {','.join(map(str, lengths))} -t {usable_threads()}"
    options += f" -ctk {args.cache} -ctv {args.cache}"
    command = [args.ik.absolute(), "-m", model.absolute(), *options.split()]
    folder = recipe.parent  # it leaves a log where it runs
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    rows = [
        line.split("|")
        for line in (done.stdout + done.stderr).splitlines()
        if re.match(r"\| +\d+ \|", line)
    ]
    seconds = float(rows[-1][5]) - (float(rows[0][5]) if case.depth else 0)
    return case.prompt * case.streams / seconds, float(rows[-1][8])


def bench(args, model, recipe, case):
    (row,) = json.loads(run("bench", recipe, *flags(case), "--json").stdout)
    return row["prefill_tps"], row["decode_tps"]


def timed(arrivals_for, case):
    """Prefill lasts until every stream has a token, and decode from there until one has all."""
    arrivals_for([[5] * 4], 2)
    prompts = [random.choices(range(256), k=case.depth + case.prompt) for _ in range(case.streams)]
    if case.depth:  # into the prefix cache
        arrivals_for([prompt[: case.depth] for prompt in prompts], 1)
    start, arrivals = time.perf_counter(), arrivals_for(prompts, case.gen + 1)
    begun, ended = max(own[0] for own in arrivals), min(own[-1] for own in arrivals)
    decoded = sum(begun + 1e-3 < moment <= ended + 1e-3 for own in arrivals for moment in own[1:])
    return case.streams * case.prompt / (begun - start), decoded / (ended - begun)


def python(args, model, recipe, case):
    with llmdeploy.load(recipe) as llm, ThreadPoolExecutor(case.streams) as pool:

        def arrivals(ids, count):
            return [
                time.perf_counter()
                for _ in llm.pieces(Prompt(ids), Options(count, ignore_eos=True))
            ]

        return timed(lambda prompts, n: list(pool.map(arrivals, prompts, [n] * len(prompts))), case)


def http(args, model, recipe, case):
    """The client shares the server's cores, so it only notes when each event arrives."""

    async def arrivals(ids, count):
        body = json.dumps({"prompt": ids, "n_predict": count, "stream": True, "ignore_eos": True})
        reader, writer = await asyncio.open_connection(
            *re.search(r"//(.+):(\d+)", process.url).groups()
        )
        head = (
            f"POST /completion HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write((head + body).encode())
        moments = [time.perf_counter() async for line in reader if line.startswith(b"data:")]
        writer.close()
        return moments[:count]

    async def together(prompts, count):
        return await asyncio.gather(*(arrivals(ids, count) for ids in prompts))

    with server(recipe) as process:
        return timed(lambda prompts, count: asyncio.run(together(prompts, count)), case)


def compare(args, contestants, model, case):
    with tempfile.TemporaryDirectory() as folder:
        recipe, serving = (
            Path(folder, "recipe.yaml"),
            {"context": case.context + 8, "parallel": case.streams},
        )
        keys = {
            "model": {"source": str(model.absolute())},
            "quantization": {"kv_cache": args.cache},
        }
        recipe.write_text(json.dumps(keys | {"profile": "cpu", "serving": serving}))
        rounds = [
            [each(args, model, recipe, case) for each in contestants] for _ in range(args.rounds)
        ]
    peers = 2 if args.ik else 1
    for phase, name in enumerate(("prefill", "decode")):
        speeds = [
            statistics.median(pair[phase] for pair in runs) for runs in zip(*rounds, strict=True)
        ]
        ratios = [
            ", ".join(f"{ours / peer:.2f}x" for peer in speeds[:peers]) for ours in speeds[peers:]
        ]
        cells = [f"{s:,.1f}" for s in speeds[:peers]] + [
            f"{s:,.1f} ({r})" for s, r in zip(speeds[peers:], ratios, strict=True)
        ]
        row = model.stem, case.prompt, case.depth, case.streams, name, *cells
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--ik", type=Path)
    for option, default in (("prompt", 512), ("depth", 0), ("streams", 1)):
        parser.add_argument(f"--{option}", type=int, nargs="+", default=[default])
    parser.add_argument("--gen", type=int, default=64)
    parser.add_argument("--cache", default="f16")
    parser.add_argument(
        "--through", nargs="+", choices=["bench", "python", "http"], default=["bench", "http"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    chosen = [llama_cpp, *[ik] * bool(given.ik), *(globals()[name] for name in given.through)]
    names = ["Model", "Prompt", "Depth", "Streams", "Phase", *(each.__name__ for each in chosen)]
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for path, prompt, depth, streams in product(
        given.models, given.prompt, given.depth, given.streams
    ):
        compare(given, chosen, path, Case(prompt, given.gen, depth, streams))
