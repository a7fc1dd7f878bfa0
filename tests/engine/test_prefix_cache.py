"""What the prefix cache reuses and keeps, on a toy model that checks what each sequence sees."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.heads import PAGE_SIZE
from tests.engine.sequences import make_sequence
from tests.engine.toy_engine import (
    FULL_ATTENTION,
    RECURRENT,
    ROLLBACK_LIMITS,
    SLIDING_WINDOW,
    ToyEngine,
)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("rollback_limit", "num_cached_tokens"),
    [
        (FULL_ATTENTION, [0, 239, 128, 128]),
        (SLIDING_WINDOW, [0, 239, 0, 128]),
        (RECURRENT, [0, 192, 0, 128]),
    ],
)
def test_what_each_kind_of_model_reuses(rollback_limit, num_cached_tokens):
    system_prompt = list(range(150))
    sequences = [make_sequence(system_prompt + [token] * 90) for token in (200, 200, 201, 202)]
    ToyEngine(parallel=1, rollback_limit=rollback_limit).serve(*sequences)
    assert [sequence.output.num_cached_tokens for sequence in sequences] == num_cached_tokens


@settings(max_examples=200)
@given(st.randoms(use_true_random=False), st.integers(1, 3), st.sampled_from(ROLLBACK_LIMITS))
def test_a_hit_ends_at_a_page_or_an_earlier_end_within_its_scope(rng, parallel, rollback_limit):
    engine = ToyEngine(
        parallel=parallel, cache_tokens=960, host_cache_tokens=960, rollback_limit=rollback_limit
    )
    sequences = []
    for _ in range(6):
        num_served = len(sequences)
        for _ in range(rng.randint(1, 3)):
            earlier = rng.choice(sequences).tokens if sequences else []
            prefix = earlier[: rng.choice([rng.randrange(200), 200])]
            suffix = rng.choices([7, 8], k=rng.choice([0, 1, 9, 70]) if prefix else 70)
            max_tokens = rng.randint(1, 9)
            scope = rng.choice([b"a", b"b"])
            sequences.append(make_sequence(prefix + suffix, max_tokens, cache_scope=scope))
        engine.serve(*sequences[num_served:])

    for sequence in sequences:
        request = sequence.request
        hit = request.prompt[: request.output.num_cached_tokens]
        if not hit:
            continue
        others = [
            other
            for other in sequences
            if other is not sequence and other.request.cache_scope == request.cache_scope
        ]
        assert any(other.tokens[: len(hit)] == hit for other in others)
        ends = [end for other in others for end in (other.request.prompt, other.tokens[:-1])]
        assert len(hit) % PAGE_SIZE == 0 or hit in ends or request.prompt in ends


@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_requests_that_arrive_together_compute_their_common_prefix_once(rollback_limit):
    sequences = [make_sequence([*range(200), *[last] * 100]) for last in range(3)]
    ToyEngine(rollback_limit=rollback_limit).serve(*sequences)
    assert [sequence.output.num_cached_tokens for sequence in sequences] == [0, 192, 192]


def take_turn(engine, history, new_tokens, max_tokens=40):
    """Returns the history after the turn, and how many of its old tokens were computed again."""
    sequence = make_sequence(history + new_tokens, max_tokens)
    engine.serve(sequence)
    return sequence.tokens, len(history) - sequence.output.num_cached_tokens


@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_side_requests_do_not_evict_a_conversation_that_fits(rollback_limit):
    rng = random.Random(0)
    engine = ToyEngine(
        rollback_limit=rollback_limit,
        checkpoint_pages=38,  # as for Qwen3.6-27B
        spare_pages=2 * 38,
        context=4096,
        cache_tokens=4096,
    )
    history, _ = take_turn(engine, [], rng.choices(range(99), k=1500))
    for _ in range(12):
        for _ in range(2):
            take_turn(engine, [], rng.choices(range(99), k=60), max_tokens=10)
        history, num_recomputed = take_turn(engine, history, rng.choices(range(99), k=100))
        assert num_recomputed <= 0.05 * len(history)


@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_the_next_turn_resumes_at_the_end_of_the_answer(rollback_limit):
    engine = ToyEngine(rollback_limit=rollback_limit)
    history, _ = take_turn(engine, [], [1] * 70)
    assert take_turn(engine, history, [2] * 5)[1] == 1  # the last token was never run


@pytest.mark.parametrize("rollback_limit", ROLLBACK_LIMITS)
def test_a_conversation_that_was_evicted_returns_from_the_host_cache(rollback_limit):
    def num_recomputed(host_cache_tokens):
        engine = ToyEngine(
            rollback_limit=rollback_limit,
            cache_tokens=320,
            spare_pages=4,
            host_cache_tokens=host_cache_tokens,
        )
        histories = [take_turn(engine, [], [token] * 200)[0] for token in range(4)]
        return [take_turn(engine, history, [9] * 20)[1] for history in histories]

    assert num_recomputed(0) == [240] * 4
    assert num_recomputed(6400) == [1] * 4


def test_a_request_that_declines_the_cache_leaves_nothing_in_it():
    engine = ToyEngine()
    engine.serve(make_sequence([1] * 200, use_prefix_cache=False))
    assert engine.kv_cache.device.num_free == engine.kv_cache.device.num_pages
