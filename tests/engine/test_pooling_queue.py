"""Packing texts into steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.engine.pooling_queue import PooledText, PoolingQueue, PoolingRequest
from llmdeploy.plans.capacity import StepShape

pytestmark = pytest.mark.quick
STEPS = [StepShape(tokens=size, sequences=8, logit_rows=8) for size in (16, 64, 256)]


def queue_of(*lengths_by_request):
    queue = PoolingQueue(STEPS, usual_tokens=64)
    for lengths in lengths_by_request:
        queue.requests.append(PoolingRequest([PooledText([0] * n) for n in lengths], 1))
    return queue


def all_steps(queue):
    while queue.requests:
        yield queue.pack_step()
        queue.drop_finished()


@given(st.lists(st.lists(st.integers(1, 256), min_size=1, max_size=30), min_size=1, max_size=4))
def test_each_text_runs_once_in_a_step_that_holds_it(lengths_by_request):
    queue = queue_of(*lengths_by_request)
    unseen = {(request, i) for request in queue.requests for i in range(len(request.texts))}
    for step in all_steps(queue):
        lengths = [request.length_of(index) for request, index in step]
        assert 0 < len(lengths) <= 8
        assert sum(lengths) <= (64 if lengths[0] <= 64 else 256)
        for text in step:
            unseen.remove(text)
    assert not unseen


def test_short_texts_fill_the_gaps():
    assert len(list(all_steps(queue_of([40, 40, 40, 24, 24, 24])))) == 3


def test_a_small_request_does_not_wait_for_a_large_one():
    queue = queue_of([64] * 100, [5])
    small = queue.requests[1]
    steps = all_steps(queue)
    assert (small, 0) in [*next(steps), *next(steps)]


def test_a_cancelled_request_runs_no_further():
    queue = queue_of([64] * 100)
    queue.requests[0].future.cancel()
    assert len(list(all_steps(queue))) == 1
