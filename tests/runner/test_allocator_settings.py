"""The environment variables that size XLA's pools of GPU memory and of pinned host memory."""

import random
from dataclasses import replace

import pytest
from jaxlib import xla_client

import llmdeploy
from llmdeploy.deploy.planning import plan_deployment
from llmdeploy.runner.machine_check import allocator_settings
from tests.kit import gpu_machine
from tests.kit.gpu_machine import H100, MIB, RTX_4090, SETTINGS

GIB = 1 << 30


@pytest.fixture
def install_cards(tmp_path, monkeypatch):
    return gpu_machine.card_installer(tmp_path, monkeypatch)


@pytest.fixture
def big_recipe(tmp_path, model_file):
    return gpu_machine.write_big_recipe(tmp_path, model_file)


def test_cards_with_unequal_free_memory_allocate_on_demand(install_cards, big_recipe):
    def variables_for(*cards):
        install_cards(*cards)
        plan = plan_deployment(big_recipe, ["split=layer", *SETTINGS]).plan
        return allocator_settings(plan, 0, {})

    assert "XLA_PYTHON_CLIENT_ALLOCATOR" not in variables_for(H100, H100)
    busy_card = replace(H100, unlisted=70_000)
    assert variables_for(H100, busy_card)["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
@pytest.mark.parametrize("value", ["0.5", ""])
def test_jax_accepts_a_fraction_that_the_user_has_set(
    install_cards, big_recipe, monkeypatch, name, value
):
    install_cards(RTX_4090)
    environment = {name: value}
    added = allocator_settings(plan_deployment(big_recipe, SETTINGS).plan, 0, environment)
    for variable, text in (environment | added).items():
        monkeypatch.setenv(variable, text)
    fraction = xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]
    if value:
        assert fraction == 0.5
    else:
        assert 0.9 < fraction < 0.97


class PinnedPool:
    """A model of XLA's best-fit allocator.

    Its regions double in size, are never returned, and stop at the limit.
    """

    def __init__(self, limit):
        self.unreserved = limit
        self._next_region_size = 2 * MIB
        self._free_chunks = []

    def allocate(self, size, keep):
        """Without `keep`, the allocation is freed at once, like the buffer of a staged copy."""
        if not any(chunk >= size for chunk in self._free_chunks):
            self._add_region(size)
        if keep:
            chunk = min(chunk for chunk in self._free_chunks if chunk >= size)
            self._free_chunks.remove(chunk)
            is_split = chunk >= 2 * size or chunk - size >= 128 * MIB
            if is_split:
                self._free_chunks.append(chunk - size)

    def _add_region(self, size):
        if size > self.unreserved:
            raise MemoryError
        was_large_enough = size <= self._next_region_size
        while size > self._next_region_size:
            self._next_region_size *= 2
        region_size = min(self._next_region_size, self.unreserved)
        self._free_chunks.append(region_size)
        self.unreserved -= region_size
        if was_large_enough:
            self._next_region_size *= 2


def pinned_limit(plan):
    return int(allocator_settings(plan, 0, {})["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"]) * GIB


def test_a_pinned_pool_can_fail_a_copy_that_is_smaller_than_its_limit():
    pool = PinnedPool(GIB)
    pool.allocate(400 * MIB, keep=False)
    with pytest.raises(MemoryError):
        pool.allocate(630 * MIB, keep=False)


def test_copies_of_any_sizes_can_be_staged(install_cards, model_file):
    install_cards(RTX_4090)
    plan = llmdeploy.plan({"model": {"source": model_file("llama-3-8b", layers=2)}}, SETTINGS)
    limit = pinned_limit(plan)
    rng = random.Random(0)
    for _ in range(200):
        pool = PinnedPool(limit)
        sizes = [int(2 ** rng.uniform(10, 30)) for _ in range(rng.randrange(60))]
        for size in [*sorted(sizes), GIB - 1]:
            pool.allocate(size, keep=False)


@pytest.mark.parametrize("model", ["gpt-oss-20b", "gpt-oss-120b", "deepseek-v3.1", "qwen3.6-27b"])
def test_pinned_weights_load_within_the_limit(install_cards, model_file, model):
    install_cards(H100)
    placement = [{"regex": "exps|token_embd|ffn_down", "to": "host"}]
    recipe = {"model": {"source": model_file(model)}, "placement": placement}
    plan = llmdeploy.plan(recipe, SETTINGS)
    limit = pinned_limit(plan)
    pool = PinnedPool(limit)
    for tensor in sorted(plan.tensors.values(), key=lambda tensor: tensor.pinned):
        size = sum(tensor.bytes.values())
        if tensor.pinned or size < GIB:
            pool.allocate(size, keep=tensor.pinned)
    assert limit - pool.unreserved <= plan.memory["host"].total
