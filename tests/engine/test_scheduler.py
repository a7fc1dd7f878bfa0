"""The scheduler and its prefix cache, on a toy model whose state is the tokens that it has seen."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from llmdeploy.engine.request import Request
from llmdeploy.engine.scheduler import Scheduler
from llmdeploy.plans.plan import Capacity, StepShape
from llmdeploy.spec.recipe import Sampling
from pallas_kernels.heads import PAGE_SIZE


class Toy:
    def __init__(self, rewind):
        self.rewind, self.pages, self.slots = rewind, {}, {}

    def copy(self, copy):
        self.pages[copy.to_page] = dict(self.pages.get(copy.page, {}))
        self.slots[copy.to_slot] = list(self.slots.get(copy.slot, []))

    def run(self, run, expected):
        for position, token in enumerate(run.tokens, run.start_position):
            self.pages.setdefault(run.pages[position // PAGE_SIZE], {})[position % PAGE_SIZE] = (
                token
            )
        assert [
            self.pages[run.pages[i // PAGE_SIZE]][i % PAGE_SIZE] for i in range(len(expected))
        ] == expected
        if self.rewind is not None:
            held = self.slots.get(run.slot) if run.start_position else []
            assert 0 <= len(held) - run.start_position <= self.rewind
            self.slots[run.slot] = held[: run.start_position] + run.tokens
            assert self.slots[run.slot] == expected


def scheduler_for(parallel, cache_tokens, rewind):
    steps = (StepShape(tokens=64, sequences=parallel, logit_rows=parallel),)
    sizes = {"context": 300, "parallel": parallel, "cache_tokens": cache_tokens}
    capacity = Capacity(**sizes, cache_type="f16", steps=steps, prefix_cache=True)
    return Scheduler(capacity, rewind), capacity


def serve(scheduler, toy, rng, leaving=()):
    scheduler.admit()
    while scheduler.running:
        while scheduler.copies:
            toy.copy(scheduler.copies.pop(0))
        entries = scheduler.next_step({})
        assert 0 < sum(entry.run.num_tokens for entry in entries) <= 64
        scheduler.launched(entries)
        for request, run in ((entry.request, entry.run) for entry in entries):
            toy.run(run, request.tokens[: run.start_position + run.num_tokens])
            request.tokens += [7] * run.logit_rows
            done = len(request.tokens) == len(request.prompt) + request.max_tokens
            request.ended = done or request in leaving and rng.random() < 0.2
        scheduler.admit()


def request_for(prompt, max_tokens=3, scope=b""):
    return Request(prompt, max_tokens, Sampling(), random.Random(), bool, cache_scope=scope)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, 200), st.integers(1, 50), st.integers(1, 50), st.booleans()),
        max_size=14,
    ),
    st.integers(1, 4),
    st.integers(300, 1200),
    st.sampled_from([None, 0, PAGE_SIZE]),
)
def test_every_request_sees_just_its_own_tokens_and_nothing_leaks(sizes, parallel, tokens, rewind):
    (scheduler, capacity), rng = scheduler_for(parallel, tokens, rewind), random.Random(0)
    requests = {
        request_for([7] * shared + rng.choices([7, 8], k=own), count): leaves
        for shared, own, count, leaves in sizes
    }
    scheduler.waiting.extend(requests)
    serve(scheduler, Toy(rewind), rng, [request for request, leaves in requests.items() if leaves])
    assert all(request.ended for request in requests)
    assert scheduler.pages.available == capacity.pool_pages
    assert sorted(scheduler.free_slots) == list(range(parallel))


def test_what_each_kind_of_model_reuses():
    system = list(range(150))
    prompts = [system + [200 + n] * 90 for n in (0, 0, 1, 2)]
    expected = {None: [0, 239, 128, 128], PAGE_SIZE: [0, 239, 0, 128], 0: [0, 192, 0, 128]}
    for rewind, cached in expected.items():
        scheduler, requests = scheduler_for(1, 1200, rewind)[0], list(map(request_for, prompts))
        scheduler.waiting.extend(requests)
        serve(scheduler, Toy(rewind), random.Random())
        assert [request.cached for request in requests] == cached


@settings(max_examples=200)
@given(st.randoms(use_true_random=False), st.integers(1, 3), st.sampled_from([None, 0, PAGE_SIZE]))
def test_a_hit_ends_at_a_page_or_an_earlier_end_within_its_scope(rng, parallel, rewind):
    scheduler, requests, toy = scheduler_for(parallel, 900, rewind)[0], [], Toy(rewind)
    for _ in range(6):
        for _ in range(rng.randint(1, 3)):
            earlier = rng.choice(requests).tokens if requests else []
            start = earlier[: rng.choice([rng.randrange(200), 200])]
            own = rng.choices([7, 8], k=rng.choice([0, 1, 9, 70]) if start else 70)
            requests.append(request_for(start + own, rng.randint(1, 9), rng.choice([b"a", b"b"])))
            scheduler.waiting.append(requests[-1])
        serve(scheduler, toy, rng)
    for request in (r for r in requests if r.cached):
        hit = request.prompt[: request.cached]
        others = [r for r in requests if r is not request and r.cache_scope == request.cache_scope]
        assert any(r.tokens[: len(hit)] == hit for r in others)
        ends = [end for r in others for end in (r.prompt, r.tokens[:-1])]
        assert len(hit) % PAGE_SIZE == 0 or hit in ends or request.prompt in ends


def test_the_next_turn_resumes_at_the_end_of_the_answer():
    scheduler, toy, first = scheduler_for(1, 1200, None)[0], Toy(None), request_for([1] * 70, 9)
    second = request_for([1] * 70 + [7] * 9 + [2] * 5)
    scheduler.waiting.extend([first, second])
    serve(scheduler, toy, random.Random())
    assert second.cached == 78


def test_requests_that_arrive_together_compute_their_common_start_once():
    scheduler, requests = (
        scheduler_for(3, 1200, None)[0],
        [request_for([*range(200), n]) for n in range(3)],
    )
    scheduler.waiting.extend(requests)
    serve(scheduler, Toy(None), random.Random())
    assert [request.cached >= 192 for request in requests] == [False, True, True]
