"""Each family at a published model's sizes, through HTTP, beside llama-server; prints a table.

    python -m benchmarks.families --peer LLAMA_SERVER [--rounds N] [NAME ...]

The weights are random, in Q4_K_M. The two servers take turns at a prompt of 512 random tokens and
an answer of 48. A figure is the median of their own `timings`, in tokens a second.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.servers import llama_server, llmdeploy_server
from tests.kit import published_shapes
from tests.kit.processes import raw
from tests.kit.published_settings import PUBLISHED

CONTEXT = 1024
PROMPT_TOKENS = 512
ANSWER_TOKENS = 48


def speeds(process, prompt):
    time.sleep(0.2)  # the other server's threads spin for a while
    body = {"prompt": prompt, "n_predict": ANSWER_TOKENS, "ignore_eos": True, "cache_prompt": False}
    status, response = raw(process, "POST", "/completion", body)
    assert status == 200, response
    return response["timings"]["prompt_per_second"], response["timings"]["predicted_per_second"]


def compare(name, path, peer_program, num_rounds):
    rng = random.Random(0)
    vocabulary = range(PUBLISHED[name].vocab_size)
    with (
        llama_server(peer_program, path, "-c", CONTEXT, "-np", 1, "--cache-ram", 0) as peer,
        llmdeploy_server(path, context=CONTEXT, parallel=1) as ours,
    ):
        prompts = [rng.choices(vocabulary, k=PROMPT_TOKENS) for _ in range(num_rounds)]
        rounds = [(*speeds(ours, prompt), *speeds(peer, prompt)) for prompt in prompts]
    prefill, decode, peer_prefill, peer_decode = map(statistics.median, zip(*rounds, strict=True))
    print_row(
        name,
        PUBLISHED[name].settings["block_count"],
        f"{prefill:.0f} / {peer_prefill:.0f} = {prefill / peer_prefill:.2f}x",
        f"{decode:.1f} / {peer_decode:.1f} = {decode / peer_decode:.2f}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=PUBLISHED, metavar="NAME")
    parser.add_argument("--peer", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_header("Model", "Layers", "Prefill", "Decode")
    for name in args.names or PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            path = published_shapes.write(name, Path(folder, "model.gguf"), fill=True)
            compare(name, path, args.peer, args.rounds)


if __name__ == "__main__":
    main()
