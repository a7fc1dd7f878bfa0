"""The attention and rope kernels against float64."""

import numpy as np
import pytest

from pallas_kernels.heads import CACHE_TYPES, Heads
from tests.kit.attention_case import TOLERANCE, attention_error, reading_only
from tests.pallas_kernels.mosaic.accuracy import attention_tolerance, kernel_attention_error

pytestmark = pytest.mark.gpu_kernels

# Each step lists how many new tokens each sequence has.
DECODE = [[60, 2], [9, 1], [1, 1]]
PREFILL = [[70, 3], [1, 66]]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_every_cache_type(mosaic, cache_type):
    heads = Heads(2, 1, 64, 0.125, 64, interleaved_rope=True)
    error = kernel_attention_error(mosaic(), heads, cache_type, PREFILL)
    assert error < attention_tolerance(cache_type)


@pytest.mark.parametrize(
    ("heads", "steps"),
    [
        (Heads(3, 1, 64, 0.125, 64, interleaved_rope=False, sliding_window=8), PREFILL),
        (Heads(2, 1, 64, 0.125, 64, interleaved_rope=False, sliding_window=8), DECODE),
        (Heads(2, 2, 128, 0.09, 128, interleaved_rope=True), [[40], [1]]),
        (Heads(1, 1, 32, 0.18, 32, interleaved_rope=False), [[20], [1]]),
        (Heads(1, 1, 96, 0.1, 96, interleaved_rope=False), [[20], [1]]),
        (Heads(2, 1, 256, 0.06, 64, interleaved_rope=False), [[5], [1]]),
        (Heads(18, 1, 576, 0.04, 64, interleaved_rope=True, latent_dim=512), [[2]]),
    ],
    ids=["window-prefill", "window-decode", "128", "32", "96", "256", "latent-576"],
)
def test_sinks_windows_and_head_sizes(mosaic, heads, steps):
    error = kernel_attention_error(mosaic(), heads, "f16", steps, sinks=True)
    assert error < TOLERANCE["f16"]


@pytest.mark.parametrize(
    ("heads", "cache_type"),
    [
        (Heads(4, 2, 64, 0.125, 64, interleaved_rope=False), "f16"),
        (Heads(2, 1, 64, 0.125, 64, interleaved_rope=False, sliding_window=130), "q8_0"),
        (Heads(2, 1, 160, 0.1, 32, interleaved_rope=True, latent_dim=128), "f16"),
    ],
    ids=["grouped", "window", "ragged-latent"],
)
def test_fused_rope_writes_the_kv_cache_for_every_split(mosaic, heads, cache_type):
    """The 14 tokens cross a page, and lie in several tiles."""
    ops = mosaic("sm_90", 64, dependent_launch=True)
    steps = [[313, 2], [14, 1], [1, 1]]
    options = {"sinks": True, "norms": not heads.latent_dim}
    error = kernel_attention_error(ops, heads, cache_type, steps, **options)
    assert error < TOLERANCE[cache_type]


def test_more_splits_than_a_thread_merges_at_once(mosaic):
    heads = Heads(1, 1, 64, 0.125, 64, interleaved_rope=True)
    error = kernel_attention_error(mosaic(processors=64), heads, "f16", [[1300], [1]])
    assert error < TOLERANCE["f16"]


@pytest.mark.parametrize(
    "settings", [{"rows": 128, "columns": 16, "stages": 4}, {"rows": 64, "columns": 64}], ids=str
)
@pytest.mark.parametrize("head_dim", [128, 512])
def test_prefill_with_other_tiles(mosaic, head_dim, settings):
    heads = Heads(3, 1, head_dim, 0.05, 64, interleaved_rope=False)
    error = kernel_attention_error(mosaic(**settings), heads, "f16", [[70]])
    assert error < TOLERANCE["f16"]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize(
    ("column", "value"), [(-1, 1e9), (-1, float("nan")), (100, 1e5), (100, -1e5)], ids=str
)
def test_a_key_or_value_that_float16_cannot_hold_is_not_ignored(mosaic, cache_type, column, value):
    """With one of the two signs, the key's score is minus infinity."""
    heads = Heads(1, 1, 64, 0.125, 32, interleaved_rope=True)

    def attend(qkv, *args):
        return mosaic().attend(qkv.at[1, column].set(value), *args)

    assert not np.isfinite(attention_error(attend, 16, heads, cache_type, [[2]]))


def test_keys_split_over_several_blocks_and_iterations(mosaic):
    heads = Heads(1, 1, 128, 0.09, 128, interleaved_rope=True)
    error = kernel_attention_error(mosaic(processors=1), heads, "q8_0", [[56]] * 5)
    assert error < TOLERANCE["q8_0"]


@pytest.mark.parametrize("normed_values", [False, True])
def test_qk_norm(mosaic, normed_values):
    heads = Heads(2, 1, 128, 0.1, 32, interleaved_rope=False, normed_values=normed_values)
    error = kernel_attention_error(mosaic(), heads, "f16", [[3], [1]], norms=True)
    assert error < TOLERANCE["f16"]


def test_a_quantized_latent_that_ends_within_a_warp(mosaic):
    heads = Heads(4, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)
    error = kernel_attention_error(mosaic(), heads, "q4_0", [[5], [1]])
    assert error < TOLERANCE["q4_0"]


@pytest.mark.parametrize("symmetric", [False, True], ids=["image", "encoder"])
def test_tokens_attend_to_later_ones(mosaic, symmetric):
    heads = Heads(2, 1, 64, 0.125, 64, False, sliding_window=32, symmetric_window=symmetric)
    error = kernel_attention_error(mosaic(), heads, "f16", [[3, 2], [68, 1]], ahead=True)
    assert error < TOLERANCE["f16"]


@pytest.mark.parametrize("value", [1e9, -1e9])
def test_a_query_that_float16_cannot_hold_is_not_ignored(mosaic, value):
    """With one of the two signs its only score is minus infinity, and a sink takes all weight."""
    heads = Heads(1, 1, 64, 0.125, 32, interleaved_rope=True)

    def attend(qkv, *args):
        return mosaic().attend(qkv.at[0, 40].set(value), *args)

    assert not np.isfinite(attention_error(attend, 16, heads, "f16", [[1]], sinks=True))


def test_a_layer_without_keys_reads_the_cache_of_another(mosaic):
    """The first step launches the `rope` kernel, and the second does not."""
    heads = Heads(2, 1, 64, 0.125, 64, interleaved_rope=False)
    attend = reading_only(mosaic().attend)
    error = attention_error(attend, lambda _: 8, heads, "f16", [[20], [2]], norms=True)
    assert error < TOLERANCE["f16"]
