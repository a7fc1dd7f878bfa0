"""The scheduler and the prefix cache, on a toy model whose state is the tokens that it has seen."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmdeploy.engine.scheduler import Scheduler
from llmdeploy.plans.capacity import Capacity, StepShape
from pallas_kernels.heads import PAGE_SIZE
from tests.engine.sequences import make_sequence

pytestmark = pytest.mark.quick

STEP_TOKENS = 64
SAMPLED_TOKEN = 7
# These are the rollback limits of models with full attention, recurrent layers and sliding windows.
FULL_ATTENTION = None
RECURRENT = 0
SLIDING_WINDOW = PAGE_SIZE
ROLLBACK_LIMITS = st.sampled_from([FULL_ATTENTION, RECURRENT, SLIDING_WINDOW])


class ToyModel:
    def __init__(self, rollback_limit):
        self.rollback_limit = rollback_limit
        self.pages = {}
        self.slots = {}

    def copy(self, copy):
        self.pages[copy.to_page] = dict(self.pages.get(copy.page, {}))
        self.slots[copy.to_slot] = list(self.slots.get(copy.slot, []))

    def forward(self, chunk, expected):
        """Writes the chunk's tokens, and checks that the sequence then sees the expected ones."""
        for position, token in enumerate(chunk.tokens, chunk.start_position):
            page = self.pages.setdefault(chunk.pages[position // PAGE_SIZE], {})
            page[position % PAGE_SIZE] = token
        visible = [
            self.pages[chunk.pages[position // PAGE_SIZE]][position % PAGE_SIZE]
            for position in range(len(expected))
        ]
        assert visible == expected
        if self.rollback_limit is not None:
            state = self.slots.get(chunk.slot) if chunk.start_position else []
            assert 0 <= len(state) - chunk.start_position <= self.rollback_limit
            self.slots[chunk.slot] = state[: chunk.start_position] + chunk.tokens
            assert self.slots[chunk.slot] == expected


class ToyEngine:
    def __init__(self, *, parallel, cache_tokens, rollback_limit):
        capacity = Capacity(
            context=300,
            parallel=parallel,
            cache_tokens=cache_tokens,
            cache_type="f16",
            steps=(StepShape(tokens=STEP_TOKENS, sequences=parallel, logit_rows=parallel),),
            prefix_cache=True,
        )
        self.scheduler = Scheduler(capacity, rollback_limit)
        self.model = ToyModel(rollback_limit)

    def serve(self, sequences, cancels=lambda sequence: False):
        """Runs the sequences to their end. After each step, `cancels` may end one early."""
        scheduler = self.scheduler
        for sequence in sequences:
            scheduler.add(sequence)
        scheduler.admit_waiting()
        while scheduler.running:
            while scheduler.pending_copies:
                self.model.copy(scheduler.pending_copies.pop(0))
            batch = scheduler.schedule({})
            assert 0 < sum(chunk.num_tokens for _, chunk in batch) <= STEP_TOKENS
            scheduler.cache_launched(batch)
            for sequence, chunk in batch:
                end = chunk.start_position + chunk.num_tokens
                self.model.forward(chunk, sequence.tokens[:end])
                if chunk.logit_rows:
                    sequence.tokens.append(SAMPLED_TOKEN)
                if len(sequence.tokens) == sequence.num_prompt_tokens + sequence.request.max_tokens:
                    sequence.output.finished = True
                elif cancels(sequence):
                    sequence.request.cancel()
            scheduler.release_ended()
            scheduler.admit_waiting()


@settings(max_examples=200)
@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 200), st.integers(1, 50), st.integers(1, 50), st.booleans()),
        max_size=14,
    ),
    parallel=st.integers(1, 4),
    cache_tokens=st.integers(300, 1200),
    rollback_limit=ROLLBACK_LIMITS,
)
def test_every_request_sees_just_its_own_tokens_and_nothing_leaks(
    shapes, parallel, cache_tokens, rollback_limit
):
    engine = ToyEngine(parallel=parallel, cache_tokens=cache_tokens, rollback_limit=rollback_limit)
    rng = random.Random(0)
    may_cancel = {}
    for num_shared, num_random, max_tokens, cancellable in shapes:
        prompt = [7] * num_shared + rng.choices([7, 8], k=num_random)
        may_cancel[make_sequence(prompt, max_tokens)] = cancellable
    engine.serve(may_cancel, cancels=lambda sequence: may_cancel[sequence] and rng.random() < 0.2)
    assert all(sequence.has_ended for sequence in may_cancel)
    assert engine.scheduler.stats().num_pages_in_use == 0
    assert sorted(engine.scheduler.free_slots) == list(range(parallel))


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
    ToyEngine(parallel=1, cache_tokens=1200, rollback_limit=rollback_limit).serve(sequences)
    assert [sequence.output.num_cached_tokens for sequence in sequences] == num_cached_tokens


@settings(max_examples=200)
@given(st.randoms(use_true_random=False), st.integers(1, 3), ROLLBACK_LIMITS)
def test_a_hit_ends_at_a_page_or_an_earlier_end_within_its_scope(rng, parallel, rollback_limit):
    engine = ToyEngine(parallel=parallel, cache_tokens=900, rollback_limit=rollback_limit)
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
        engine.serve(sequences[num_served:])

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


def test_the_next_turn_resumes_at_the_end_of_the_answer():
    first = make_sequence([1] * 70, max_tokens=9)
    second = make_sequence([1] * 70 + [SAMPLED_TOKEN] * 9 + [2] * 5)
    ToyEngine(parallel=1, cache_tokens=1200, rollback_limit=FULL_ATTENTION).serve([first, second])
    assert second.output.num_cached_tokens == 78


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    sequences = [make_sequence([*range(200), last]) for last in range(3)]
    ToyEngine(parallel=3, cache_tokens=1200, rollback_limit=FULL_ATTENTION).serve(sequences)
    was_cached = [sequence.output.num_cached_tokens >= 192 for sequence in sequences]
    assert was_cached == [False, True, True]
