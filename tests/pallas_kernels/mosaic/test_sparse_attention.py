"""The indexer kernel, and the attention kernel with a selection, against float64."""

import pytest

from pallas_kernels.heads import CACHE_TYPES, Heads
from pallas_kernels.mosaic import indexer
from tests.kit.sparse_case import selected_attention_error, selection_error
from tests.pallas_kernels.mosaic.accuracy import attention_tolerance

pytestmark = pytest.mark.gpu_kernels


def indexer_heads(count, head_dim=32):
    return Heads(count, 1, head_dim, 0.125, 32, interleaved_rope=False, latent_dim=head_dim)


def own_size(tile_tokens):
    """Pads each step by itself, so that small steps take the kernels' ways for decode."""
    return lambda num_tokens: tile_tokens


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_the_indexer_selects_the_best_keys(mosaic, cache_type):
    heads = indexer_heads(10, head_dim=64)
    error = selection_error(mosaic().select_keys, 2, heads, cache_type, [[6, 2], [1, 3]], top_k=4)
    assert error < attention_tolerance(cache_type)


def test_blocks_take_several_tokens_in_prefill_and_share_one_in_decode(mosaic, monkeypatch):
    monkeypatch.setattr(indexer, "GPU_SCORE_ROWS", 8)
    select_keys = mosaic(processors=16).select_keys
    error = selection_error(select_keys, own_size(1), indexer_heads(1), "f32", [[142], [1]], 132)
    assert error < attention_tolerance("f32")


def test_more_keys_than_the_threads_rank_at_once(mosaic):
    heads = indexer_heads(3)
    error = selection_error(mosaic().select_keys, own_size(1), heads, "f16", [[2100], [1]], 2090)
    assert error < attention_tolerance("f16")


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_attention_to_selected_keys(mosaic, cache_type):
    """The first step launches the `rope` kernel, and the second does not."""
    heads = Heads(3, 1, 160, 0.1, 32, interleaved_rope=True, latent_dim=128)
    steps = [[20, 1], [3, 1]]
    error = selected_attention_error(mosaic().attend, own_size(4), heads, cache_type, steps, 12)
    assert error < attention_tolerance(cache_type)


def test_every_split_of_a_selection_may_hold_a_new_key(mosaic):
    heads = Heads(1, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)
    attend = mosaic(processors=64, dependent_launch=True).attend
    error = selected_attention_error(attend, own_size(1), heads, "f16", [[150], [5]], top_k=140)
    assert error < attention_tolerance("f16")
