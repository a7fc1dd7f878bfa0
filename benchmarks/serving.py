"""Speculation and grammars on real prompts, beside llama-server; prints Markdown tables.

    python -m benchmarks.serving MODEL.gguf --draft SMALL.gguf --peer LLAMA_SERVER [--rounds N]

All servers run at once and take turns. A figure is the median of their own `timings`, in tokens a
second of greedy decoding. A ratio is the median of those within each round.
"""

import argparse
import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from benchmarks.markdown import print_header, print_row
from llmdeploy.bench.measure import load_tasks
from llmdeploy.spec.machine import usable_threads
from tests.kit.processes import raw, server, until

CONTEXT = 1024
PERSON_FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
PEOPLE_SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": PERSON_FIELDS},
}
PEOPLE_PROMPT = "List twenty people as a JSON array of objects with name, age and job."


class Result(NamedTuple):
    decode_tps: float
    ratio: float  # to the first contestant


@contextmanager
def llama_server(program, model, *extra_flags):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    flags = ["-m", model, "--port", port, "-c", CONTEXT, "-np", 1, "-t", usable_threads()]
    peer = SimpleNamespace(url=f"http://127.0.0.1:{port}")

    def is_healthy():
        try:
            status, _ = raw(peer, "GET", "/health")
        except OSError:
            return False
        return status == 200

    command = [program, *map(str, flags), *extra_flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_healthy)
            yield peer
        finally:
            process.terminate()


@contextmanager
def llmdeploy_server(model, speculative=None):
    serving = {"context": CONTEXT, "parallel": 1, "speculative": speculative}
    recipe = {"model": {"source": str(model)}, "profile": "cpu", "serving": serving}
    with tempfile.TemporaryDirectory() as folder:
        recipe_path = Path(folder, "recipe.yaml")
        recipe_path.write_text(json.dumps(recipe))
        with server(recipe_path) as process:
            yield process


def decode_speed(process, prompt, request_fields):
    time.sleep(0.1)  # the previous server's threads spin for a while
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, **request_fields}
    status, response = raw(process, "POST", "/v1/chat/completions", body)
    assert status == 200, response
    return response["timings"]["predicted_per_second"]


def race(contestants, prompt, num_rounds):
    """Returns a Result for each contestant, which is a server and the fields of its request."""
    rounds = [
        [decode_speed(process, prompt, fields) for process, fields in contestants]
        for _ in range(num_rounds)
    ]
    return [
        Result(
            decode_tps=statistics.median(speeds[index] for speeds in rounds),
            ratio=statistics.median(speeds[index] / speeds[0] for speeds in rounds),
        )
        for index in range(len(contestants))
    ]


def compare_speculation(servers, num_rounds):
    print_header("Task", *servers)
    contestants = [(process, {"max_tokens": 200}) for process in servers.values()]
    for task, prompt in load_tasks().items():
        baseline, *others = race(contestants, prompt, num_rounds)
        cells = [f"{result.decode_tps:.1f} ({result.ratio:.1f}x)" for result in others]
        print_row(task, f"{baseline.decode_tps:.1f}", *cells)


def compare_grammars(servers, num_rounds):
    print_header("Server", "Free", "With a JSON Schema")
    for name in ("llama.cpp", "llmdeploy"):
        contestants = [
            (servers[name], {"max_tokens": 32}),
            (servers[name], {"max_tokens": 32, "json_schema": PEOPLE_SCHEMA}),
        ]
        free, constrained = race(contestants, PEOPLE_PROMPT, num_rounds)
        constrained_cell = f"{constrained.decode_tps:.1f} ({constrained.ratio:.0%})"
        print_row(name, f"{free.decode_tps:.1f}", constrained_cell)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = args.model.absolute()
    draft = str(args.draft.absolute())
    launchers = {
        "llama.cpp": llama_server(args.peer, model),
        "its ngram": llama_server(args.peer, model, "--spec-type", "ngram-simple"),
        "its draft": llama_server(args.peer, model, "--spec-type", "draft-simple", "-md", draft),
        "llmdeploy": llmdeploy_server(model),
        "ngram": llmdeploy_server(model, {"type": "ngram"}),
        "draft": llmdeploy_server(model, {"type": "draft", "source": draft}),
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(launcher) for name, launcher in launchers.items()}
        compare_speculation(servers, args.rounds)
        print()
        compare_grammars(servers, 6 * args.rounds)  # its answers are about a sixth as long


if __name__ == "__main__":
    main()
