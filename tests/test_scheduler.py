import random

from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.engine.batch import LAST_SAMPLED
from llmdeploy.engine.scheduler import Request, Scheduler
from llmdeploy.planner.plan import Capacity, StepShape
from llmdeploy.spec.recipe import Sampling
from pallas_kernels.heads import PAGE


@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 100), st.booleans()), max_size=12),
    st.integers(1, 4),
    st.integers(300, 1200),
)
def test_every_request_runs_whole_on_its_own_pages_and_nothing_leaks(sizes, parallel, cache_tokens):
    steps = (StepShape(tokens=64, sequences=parallel),)
    capacity = Capacity(
        context=300, parallel=parallel, cache_tokens=cache_tokens, cache_type="f16", steps=steps
    )
    scheduler, rng = Scheduler(capacity), random.Random(0)
    requests = {Request(list(range(n)), m, Sampling(), rng, bool): leaves for n, m, leaves in sizes}
    fed, drawn = {r: [] for r in requests}, dict.fromkeys(requests, 0)
    scheduler.waiting.extend(requests)
    scheduler.admit()
    while entries := scheduler.next_step():
        pages = [page for entry in entries for page in entry.run.pages]
        assert len(set(pages)) == len(pages) and len({e.run.slot for e in entries}) == len(entries)
        assert sum(len(entry.run.tokens) for entry in entries) <= 64
        for entry in entries:
            request = entry.request
            assert entry.run.position == len(fed[request])
            fed[request] += entry.run.tokens
            assert len(fed[request]) <= PAGE * len(entry.run.pages)
            drawn[request] += entry.samples
            request.ended = (
                drawn[request] == request.max_tokens or requests[request] and rng.random() < 0.1
            )
        scheduler.admit()
    for request, leaves in requests.items():
        assert leaves or fed[request] == request.prompt + [LAST_SAMPLED] * (request.max_tokens - 1)
    assert sorted(scheduler.free_pages) == list(range(capacity.pool_pages))
    assert sorted(scheduler.free_slots) == list(range(parallel))
