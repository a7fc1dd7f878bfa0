"""The indexer and attention to its selection, in XLA and in the CPU kernels, against float64."""

import pytest

from llmdeploy.ops.gemm import GemmOps
from pallas_kernels import reference_sparse
from pallas_kernels.heads import CACHE_TYPES, Heads
from tests.kit.attention_case import TOLERANCE
from tests.kit.sparse_case import selected_attention_error, selection_error

# The first sequence passes top-k within a tile, the second within a later step, the third never.
STEPS = [[100, 0, 3], [1, 69, 1], [60, 3, 1], [1, 1, 1]]
TOP_K = 70
LATENT = Heads(6, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)


def indexer_heads(count):
    return Heads(count, 1, 64, 0.125, 32, interleaved_rope=False, latent_dim=64)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(reference_sparse, "INDEXER_PAGES_AT_ONCE", 2)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_the_indexer_selects_the_best_keys(ops, cache_type):
    error = selection_error(ops.select_keys, 8, indexer_heads(6), cache_type, STEPS, TOP_K)
    assert error < TOLERANCE[cache_type]


def test_of_equal_keys_the_earlier_is_selected(ops):
    error = selection_error(ops.select_keys, 1, indexer_heads(1), "f32", STEPS, top_k=20)
    assert error < TOLERANCE["f32"]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_attention_to_selected_keys(ops, cache_type):
    error = selected_attention_error(ops.attend, 8, LATENT, cache_type, STEPS, TOP_K)
    assert error < TOLERANCE[cache_type]


def test_a_long_selection_is_split_over_the_threads(ops):
    error = selected_attention_error(ops.attend, 1, LATENT, "f32", [[700], [1]], top_k=600)
    assert error < TOLERANCE["f32"]


@pytest.mark.parametrize(("cache_type", "tile_tokens"), [("f16", 23), ("q8_0", 1)])
def test_the_gemm_kernels(cache_type, tile_tokens):
    ops = GemmOps()
    case = (cache_type, STEPS, TOP_K)
    errors = [
        selection_error(ops.select_keys, tile_tokens, indexer_heads(6), *case),
        selected_attention_error(ops.attend, tile_tokens, LATENT, *case),
    ]
    assert all(error < TOLERANCE[cache_type] for error in errors)
