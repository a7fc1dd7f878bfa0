"""Times the host's work for a decode step, without a model; prints a Markdown table.

    python -m benchmarks.scheduler [--requests N] [--depth N]

Figures are means in microseconds, over steps in which every request takes new pages.
"""

import argparse
import random
import time
from collections import Counter

from benchmarks.markdown import print_header, print_row
from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.request import Request
from llmdeploy.engine.sampling_metadata import build_sampling_metadata
from llmdeploy.engine.scheduler import Scheduler
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.step_budget import StepBudget
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.runner.batch import pack
from llmdeploy.spec.recipe import Sampling

STEPS = 640
STEP_TOKENS = 2048


def decoding_scheduler(capacity, depth):
    """Returns a scheduler whose slots are all decoding, with as many requests waiting."""
    kv_cache = KVCacheManager(capacity, rollback_limit=None, checkpoint_pages=0)
    scheduler = Scheduler(capacity, kv_cache, StepBudget(lambda *_: 1e-3, STEP_TOKENS))
    rng = random.Random(0)
    for _ in range(2 * capacity.parallel):
        request = Request(
            prompt=rng.choices(range(50_000), k=depth + rng.randrange(64)),
            max_tokens=capacity.context,
            sampling=Sampling(),
            on_token=lambda _: True,
            on_error=print,
        )
        scheduler.queue.add(SequenceState(request))
    scheduler.queue.update()
    while not all(sequence.is_decoding for sequence in scheduler.running):
        finish_step(scheduler.schedule({}))
        scheduler.cache_launched()
        scheduler.queue.update()
    return scheduler


def finish_step(batch):
    for sequence, chunk in batch:
        sequence.tokens += [1] * chunk.logit_rows


def microseconds_for_a_step(num_requests, depth):
    context = 2 * (depth + STEPS + num_requests)
    shape = StepShape(tokens=num_requests, sequences=num_requests, logit_rows=num_requests)
    capacity = Capacity(
        context=context,
        parallel=num_requests,
        cache_tokens=context * num_requests,
        cache_type="f16",
        steps=(shape, shape.model_copy(update={"tokens": STEP_TOKENS})),
        prefix_cache=True,
    )
    scheduler = decoding_scheduler(capacity, depth)
    seconds = Counter()

    def timed(part, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[part] += time.perf_counter() - start
        return result

    for _ in range(STEPS):
        timed("Scheduler", scheduler.queue.update)
        batch = timed("Scheduler", scheduler.schedule, {})
        timed("Scheduler", scheduler.cache_launched)
        chunks = [chunk for _, chunk in batch]
        timed("Packing the batch", pack, chunks, shape, capacity.pages_per_sequence)
        timed("The sampler's input", build_sampling_metadata, batch, num_requests, None)
        finish_step(batch)
    return {part: 1e6 * total / STEPS for part, total in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--depth", type=int, default=4000)
    args = parser.parse_args()
    rows = {count: microseconds_for_a_step(count, args.depth) for count in args.requests}
    print_header("Requests", *rows[args.requests[0]])
    for count, parts in rows.items():
        print_row(str(count), *(f"{value:.0f}" for value in parts.values()))


if __name__ == "__main__":
    main()
