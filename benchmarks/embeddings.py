"""Embeds 1,000 texts of mixed lengths, beside llama-server and sentence-transformers.

    python -m benchmarks.embeddings hf://OWNER/NAME --peer LLAMA_SERVER [--python PYTHON]

Both servers run the same GGUF file, and are timed at the client, with the texts in one request and
then in requests of one text. PYTHON has sentence-transformers, which is timed in its own process,
without HTTP. A figure is the median of the rounds, in texts a second.
"""

import argparse
import json
import pydoc_data.topics
import random
import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import llmdeploy
from benchmarks.markdown import print_header, print_row
from benchmarks.servers import llama_server, llmdeploy_server
from llmdeploy.quantize.convert import prepare_gguf
from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.processes import raw

NUM_SINGLE_TEXTS = 100
PEER_SLOTS = 32
SENTENCE_TRANSFORMERS = """
import json, sys, time, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    batches = json.loads(line)
    start = time.perf_counter()
    for batch in batches:
        model.encode(batch)
    print(time.perf_counter() - start, flush=True)
"""


def mixed_texts(tokenizer, context):
    """Passages of Python's own manual, from a few words to as many as fit."""
    rng = random.Random(0)
    words = " ".join(pydoc_data.topics.topics.values()).split()
    texts = []
    while len(texts) < 1000:
        start = rng.randrange(len(words))
        text = " ".join(words[start : start + round(rng.lognormvariate(3.3, 0.9)) + 1])
        if len(tokenizer.encode_input(text)) < context:
            texts.append(text)
    return texts


def server_seconds(process, batches):
    start = time.perf_counter()
    for batch in batches:
        status, response = raw(process, "POST", "/v1/embeddings", {"input": batch})
        assert status == 200, response
    return time.perf_counter() - start


def library_seconds(process, batches):
    print(json.dumps(batches), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--peer", required=True)
    parser.add_argument("--python")
    parser.add_argument("--weights", help="as quantization.weights")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    recipe = {"model": {"source": args.source}, "quantization": {"weights": args.weights}}
    plan = llmdeploy.plan(recipe)
    folder, header = prepare_gguf(plan)
    path = folder.fetch(header.files[0])
    context = plan.capacity.context
    texts = mixed_texts(Tokenizer(header), context)
    flags = ["--embeddings", "-np", PEER_SLOTS, "-c", PEER_SLOTS * context, "--cache-ram", 0]
    with ExitStack() as stack:
        servers = {
            "llmdeploy": llmdeploy_server(path),
            "llama.cpp": llama_server(args.peer, path, *flags),
        }
        timers = {
            name: partial(server_seconds, stack.enter_context(launcher))
            for name, launcher in servers.items()
        }
        if args.python:
            command = [args.python, "-c", SENTENCE_TRANSFORMERS, args.source.removeprefix("hf://")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            library = stack.enter_context(subprocess.Popen(command, **pipes))
            timers["sentence-transformers"] = partial(library_seconds, library)
        for timer in timers.values():
            timer([texts[:10]])
        print_header("Requests", *timers)
        cases = {
            "All at once": [texts],
            "One by one": [[text] for text in texts[:NUM_SINGLE_TEXTS]],
        }
        for case, batches in cases.items():
            rounds = [[timer(batches) for timer in timers.values()] for _ in range(args.rounds)]
            seconds = map(statistics.median, zip(*rounds, strict=True))
            print_row(case, *(f"{sum(map(len, batches)) / each:.0f}" for each in seconds))


if __name__ == "__main__":
    main()
