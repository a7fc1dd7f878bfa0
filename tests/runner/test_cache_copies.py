"""State checkpoints and the host cache give back the very bits that they were given."""

import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy.runner.array_specs import flat_state_specs
from llmdeploy.runner.cache_copy import CacheCopy, CopyKind
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.kit.reference import Reference


def bits_of(array):
    return np.array(array).view(np.uint8)


@pytest.mark.parametrize(
    ("name", "cache_type"),
    [
        ("tiny-qwen35", "f16"),
        ("tiny-qwen35", "bf16"),
        ("tiny-qwen35", "q4_0"),
        ("tiny-gemma4", "q8_0"),
    ],
)
def test_a_checkpoint_survives_in_pages_of_any_type(model_file, name, cache_type):
    rng = np.random.default_rng(0)
    with llmdeploy.load(recipe(model_file(name), "cpu", cache_type, context=256)) as llm:
        runner = llm.engine.runner
        capacity = llm.plan.capacity
        specs = flat_state_specs(llm.plan)
        # Random bits include NaNs of every kind, which arithmetic would change.
        for index, array in enumerate(runner.state):
            values = np.frombuffer(rng.bytes(array.nbytes), array.dtype).reshape(array.shape)
            runner.state[index] = jax.device_put(values.copy(), array.sharding)
        before = [bits_of(array) for array in runner.state]
        pages = rng.permutation(capacity.pool_pages)[: llm.plan.checkpoint_pages]
        runner.copy(CacheCopy(CopyKind.SAVE_CHECKPOINT, [0], pages, position=100))
        runner.copy(CacheCopy(CopyKind.RESTORE_CHECKPOINT, pages, [1], position=100))

        for spec, array, expected in zip(specs, runner.state, before, strict=True):
            actual = bits_of(array)
            if spec.in_pool:
                expected[pages] = actual[pages]
            elif spec.paged:
                ring_pages = capacity.ring_pages(spec.sliding_window)
                expected[ring_pages : ring_pages + 2] = expected[:2]
            else:
                expected[1] = expected[0]
            assert (actual == expected).all()


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("tiny-llama", {"split": "tensor"}),
        ("tiny-gemma4", {"split": "layer"}),
        ("tiny-qwen35", {"placement": [{"layers": "0-1", "to": "cpu"}]}),
    ],
)
def test_an_evicted_conversation_returns_from_the_host_cache(model_file, name, placement):
    path = model_file(name)
    keys = recipe(path, "cpu", context=256, parallel=1, host_cache_tokens="64k")
    with llmdeploy.load(keys | {"profile": "emulated"} | placement) as llm:
        assert llm.memory()["host"]["cache"] == llm.plan.memory["host"].cache
        histories = [generate_greedy(llm, random_tokens(150, seed), 20).tokens for seed in range(4)]
        for history in histories[:2]:
            result = generate_greedy(llm, [*history, 1, 2, 3], 2)
            assert result.output.num_cached_tokens == len(history) - 1
            expected = Reference(path).logits(result.tokens)[-3:-1]
            assert np.abs(np.array(result.logits) - expected).max() < 2e-3
        assert llm.engine.scheduler.stats().num_host_pages_in_use
