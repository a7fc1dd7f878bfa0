"""llmdeploy beside llama.cpp on the CPU, through `bench`, Python and HTTP; prints a Markdown table.

    python -m benchmarks.cpu MODEL.gguf ... --peer-python PYTHON [--prompt N ...] [--rounds N]

PYTHON has a natively built llama-cpp-python. The contestants take turns, since a shared machine's
memory bandwidth drifts, and each figure is the median of the rounds.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import openai

import llmdeploy
from llmdeploy.options import Options
from llmdeploy.text.prompting import Prompt
from tests.kit.processes import run, server

PEER = Path(__file__).with_name("llama_cpp_peer.py")


def peer(args, model, recipe, prompt):
    command = [
        args.peer_python,
        PEER,
        model,
        f"--prompt={prompt}",
        f"--gen={args.gen}",
        "--repeat=1",
    ]
    row = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return row["prefill_tps"], row["decode_tps"]


def bench(args, model, recipe, prompt):
    (row,) = json.loads(
        run("bench", recipe, "--prompt", prompt, "--gen", args.gen, "--repeat", 1, "--json").stdout
    )
    return row["prefill_tps"], row["decode_tps"]


def timed(stream_for, prompt, gen):
    """Prefill lasts until the first token arrives, and decode from there to the last."""
    list(stream_for([5] * 4, 2))
    start = time.perf_counter()
    arrivals = [
        time.perf_counter() for _ in stream_for(random.choices(range(256), k=prompt), gen + 1)
    ]
    return prompt / (arrivals[0] - start), gen / (arrivals[-1] - arrivals[0])


def python(args, model, recipe, prompt):
    with llmdeploy.load(recipe) as llm:
        return timed(
            lambda ids, n: llm.pieces(Prompt(ids), Options(n, ignore_eos=True)), prompt, args.gen
        )


def http(args, model, recipe, prompt):
    with server(recipe) as process:
        create = openai.OpenAI(base_url=process.url, api_key="none").completions.create
        options = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
        return timed(lambda ids, n: create(prompt=ids, max_tokens=n, **options), prompt, args.gen)


def compare(args, model, prompt):
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "recipe.yaml")
        settings = {
            "model": {"source": str(model.absolute())},
            "serving": {"context": prompt + args.gen + 8},
        }
        recipe.write_text(json.dumps(settings | {"profile": "cpu"}))
        rounds = [
            [each(args, model, recipe, prompt) for each in (peer, bench, python, http)]
            for _ in range(args.rounds)
        ]
    for phase, name in enumerate(("prefill", "decode")):
        theirs, *ours = (
            statistics.median(pair[phase] for pair in runs) for runs in zip(*rounds, strict=True)
        )
        cells = [f"{speed:,.1f} ({speed / theirs:.2f}x)" for speed in ours]
        print(
            f"| {model.stem} | {prompt} | {name} | {theirs:,.1f} | {' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--prompt", type=int, nargs="+", default=[512])
    parser.add_argument("--gen", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Model | Prompt | Phase | llama.cpp | `bench` | Python | HTTP |\n" + "|---" * 7 + "|")
    for path in arguments.models:
        for length in arguments.prompt:
            compare(arguments, path, length)
