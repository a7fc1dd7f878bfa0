"""Admission and preemption, on a toy model that checks what each sequence sees."""

import random

import pytest

from tests.engine.sequences import make_sequence
from tests.engine.toy_engine import ROLLBACK_LIMITS, SAMPLED_TOKEN, ToyEngine

pytestmark = pytest.mark.quick


def random_engine(rng):
    return ToyEngine(
        parallel=rng.randint(1, 6),
        cache_tokens=rng.choice([320, 400, 640, 1280]),
        host_cache_tokens=rng.choice([0, 0, 200, 640, 3000]),
        prefix_cache=rng.random() < 0.9,
        rollback_limit=rng.choice(ROLLBACK_LIMITS),
        checkpoint_pages=rng.randint(1, 4),
        run_ahead=rng.random() < 0.4,
        draft=lambda _: rng.choices([SAMPLED_TOKEN, SAMPLED_TOKEN, 8], k=rng.randrange(5)),
    )


def random_request(rng, earlier):
    """Returns its answers. Its prompt often continues or repeats an earlier text."""
    start = rng.choice(earlier).tokens[: rng.choice([rng.randrange(250), 250])] if earlier else []
    prompt = start + rng.choices([7, 8], k=rng.choice([0, 1, 9, 60]) if start else 70)
    fields = {
        "client": object(),
        "cache_scope": rng.choice([b"a", b"a", b"b"]),
        "use_prefix_cache": rng.random() < 0.8,
    }
    max_tokens = min(rng.choice([1, 5, 40, 320]), 320 - len(prompt))
    return [make_sequence(prompt, max_tokens, **fields) for _ in range(rng.choice([1, 1, 1, 5]))]


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_with_random_arrivals_and_cancels_every_request_ends_and_nothing_leaks(first_seed):
    num_preemptions = 0
    for seed in range(first_seed, first_seed + 30):
        rng = random.Random(seed)
        engine = random_engine(rng)
        sequences = []
        for _ in range(12):
            for sequence in random_request(rng, sequences):
                sequences.append(sequence)
                engine.queue.add(sequence)
            for _ in range(rng.choice([0, 1, 3, 60])):
                engine.step()
            if rng.random() < 0.4:
                rng.choice(sequences).request.cancel()
        engine.serve()

        assert all(sequence.has_ended for sequence in sequences)
        assert not engine.queue.waiting and not engine.queue.running
        assert len(set(engine.queue.free_slots)) == len(engine.queue.free_slots)
        for scope in (b"a", b"b"):
            engine.kv_cache.drop_scope(scope)
        for pool in (engine.kv_cache.device, engine.kv_cache.host):
            assert (pool.num_held, pool.num_free) == (0, pool.num_pages)
        num_preemptions += engine.queue.num_preemptions
    assert num_preemptions > 30


def test_a_request_that_may_fill_the_context_reserves_only_what_it_has():
    engine = ToyEngine(cache_tokens=320)
    first, second = make_sequence([1] * 10, 310), make_sequence([2] * 10, 310)
    engine.queue.add(first)
    engine.queue.add(second)
    engine.step()
    assert engine.first_token_step == {first: 1, second: 1}
    assert engine.scheduler.stats().num_pages_in_use == 2


def test_the_sequence_that_loses_least_is_preempted_but_never_the_oldest():
    engine = ToyEngine(context=640, cache_tokens=640)
    oldest, long, short = (make_sequence([n] * n, 200) for n in (1, 200, 70))
    for sequence in (oldest, long, short):
        engine.queue.add(sequence)
    while not engine.queue.num_preemptions:
        engine.step()
    assert engine.queue.waiting == [short]
    engine.serve()
    assert oldest.num_preemptions == 0 and len(short.tokens) == 270


def test_short_requests_overtake_one_that_waits_for_pages_but_do_not_starve_it():
    engine = ToyEngine(context=640, cache_tokens=640)
    long = make_sequence([1] * 600, 2)
    engine.queue.add(make_sequence([2] * 5, 20))
    engine.queue.add(long)
    shorts = []
    while not long.has_ended:
        shorts.append(make_sequence([3] * 5, 8))
        engine.queue.add(shorts[-1])
        engine.step()
        assert engine.num_steps < 100
    assert engine.first_token_step[shorts[0]] == 1


@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_a_client_with_many_answers_gives_up_slots_and_loses_no_work(rollback_limit):
    engine = ToyEngine(rollback_limit=rollback_limit, cache_tokens=2560)
    prompt = [1] * 10
    for _ in range(8):
        engine.queue.add(make_sequence(prompt, 50, client="many"))
    for _ in range(20):
        engine.step()
    other = make_sequence([2] * 10, 5)
    engine.serve(other)
    assert engine.first_token_step[other] == 21
    assert engine.queue.num_preemptions == 1
    assert engine.num_computed_tokens <= 8 * (10 + 49) + 10 + 4


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_the_answers_to_one_prompt_share_its_pages(rollback_limit, prefix_cache):
    engine = ToyEngine(rollback_limit=rollback_limit, prefix_cache=prefix_cache)
    prompt = list(range(205))
    answers = [make_sequence(prompt, 30, client="many") for _ in range(4)]
    for sequence in answers:
        engine.queue.add(sequence)
    while len(engine.first_token_step) < 4:
        engine.step()
    assert engine.scheduler.stats().num_pages_in_use == 3 + 4
    assert engine.num_computed_tokens < 205 + 4 * 15
