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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from llmdeploy.bench.measure import tasks
from llmdeploy.spec.machine import usable_threads
from tests.kit.processes import raw, server, until

PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
PEOPLE = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": PERSON}}
ASKED = "List twenty people as a JSON array of objects with name, age and job."


@contextmanager
def llama_server(program, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [program, "-m", model, "--port", port, "-c", 1024, "-np", 1, "-t", usable_threads()]
    peer = SimpleNamespace(url=f"http://127.0.0.1:{port}")

    def healthy():
        with suppress(OSError):
            return raw(peer, "GET", "/health")[0] == 200

    with subprocess.Popen([*map(str, command), *flags], stderr=subprocess.DEVNULL) as process:
        try:
            until(healthy)
            yield peer
        finally:
            process.terminate()


@contextmanager
def ours(model, **speculative):
    serving = {"context": 1024, "parallel": 1, "speculative": speculative or None}
    with tempfile.TemporaryDirectory() as folder:
        recipe = {"model": {"source": str(model)}, "profile": "cpu", "serving": serving}
        (path := Path(folder, "recipe.yaml")).write_text(json.dumps(recipe))
        with server(path) as process:
            yield process


def speeds(contestants, text, rounds):
    """Each contestant is a server and further fields of its request. Returns speeds and ratios."""

    def once(process, fields):
        time.sleep(0.1)  # the last one's threads spin for a while
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 200, **fields}
        status, answer = raw(process, "POST", "/v1/chat/completions", body | {"temperature": 0})
        assert status == 200, answer
        return answer["timings"]["predicted_per_second"]

    runs = [[once(*contestant) for contestant in contestants] for _ in range(rounds)]
    return [
        (
            statistics.median(own),
            statistics.median(s / run[0] for s, run in zip(own, runs, strict=True)),
        )
        for own in zip(*runs, strict=True)
    ]


def main(args, stack):
    model, draft = args.model.absolute(), str(args.draft.absolute())
    servers = {
        "llama.cpp": llama_server(args.peer, model),
        "its ngram": llama_server(args.peer, model, "--spec-type", "ngram-simple"),
        "its draft": llama_server(args.peer, model, "--spec-type", "draft-simple", "-md", draft),
        "llmdeploy": ours(model),
        "ngram": ours(model, type="ngram"),
        "draft": ours(model, type="draft", source=draft),
    }
    running = {name: stack.enter_context(each) for name, each in servers.items()}
    print(f"| Task | {' | '.join(running)} |\n" + "|---" * 7 + "|")
    for task, text in tasks().items():
        (plain, _), *others = speeds([(each, {}) for each in running.values()], text, args.rounds)
        cells = " | ".join("{:.1f} ({:.1f}x)".format(*pair) for pair in others)
        print(f"| {task} | {plain:.1f} | {cells} |", flush=True)
    print("\n| Server | Free | With a JSON Schema |\n" + "|---" * 3 + "|")
    for name in ("llama.cpp", "llmdeploy"):
        both = [
            (running[name], fields | {"max_tokens": 32}) for fields in ({}, {"json_schema": PEOPLE})
        ]
        (free, _), (held, share) = speeds(both, ASKED, 6 * args.rounds)
        print(f"| {name} | {free:.1f} | {held:.1f} ({share:.0%}) |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    with ExitStack() as servers:
        main(parser.parse_args(), servers)
