"""Speculation and grammars on real prompts, beside llama-server; prints Markdown tables.

    python -m benchmarks.serving MODEL.gguf --draft SMALL.gguf --peer LLAMA_SERVER [--rounds N]

All servers run at once and take turns. A figure is the median of their own `timings`, in tokens a
second of greedy decoding. A ratio is the median of those within each round.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import print_header, print_row
from benchmarks.servers import llama_server, llmdeploy_server
from llmdeploy.bench.measure import load_tasks
from tests.kit.processes import raw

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
    peer = partial(llama_server, args.peer, model, "-c", CONTEXT, "-np", 1)
    ours = partial(llmdeploy_server, model, context=CONTEXT, parallel=1)
    launchers = {
        "llama.cpp": peer(),
        "its ngram": peer("--spec-type", "ngram-simple"),
        "its draft": peer("--spec-type", "draft-simple", "-md", draft),
        "llmdeploy": ours(),
        "ngram": ours(speculative={"type": "ngram"}),
        "draft": ours(speculative={"type": "draft", "source": draft}),
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(launcher) for name, launcher in launchers.items()}
        compare_speculation(servers, args.rounds)
        print()
        compare_grammars(servers, 6 * args.rounds)  # its answers are about a sixth as long


if __name__ == "__main__":
    main()
