"""`attend` in plain XLA and in every version of the CPU kernels, against float64."""

import math

import pytest

from pallas_kernels.heads import CACHE_TYPES, Heads
from tests.kit.attention_case import TOLERANCE, attention_error, reading_only

STEPS = [[70, 0, 3], [1, 130, 1], [1, 1, 66]]  # the new tokens of three sequences, in each step


@pytest.mark.quick
@pytest.mark.parametrize("ops", ["xla", "portable"], indirect=True)
def test_a_prefill_and_a_decode_step(ops):
    heads = Heads(2, 1, 16, 0.25, 16, interleaved_rope=True)
    assert attention_error(ops.attend, 8, heads, "f16", [[9], [1]]) < TOLERANCE["f16"]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_every_cache_type(ops, cache_type):
    heads = Heads(6, 2, 64, 0.125, 64, interleaved_rope=True)
    tile_tokens = ops.tile_tokens(heads, 128, 3)
    error = attention_error(ops.attend, tile_tokens, heads, cache_type, STEPS, stale=math.nan)
    assert error < TOLERANCE[cache_type]


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 80, 0.1, 32, interleaved_rope=False),
        Heads(8, 1, 64, 0.125, 64, interleaved_rope=False, sliding_window=8),
        Heads(5, 1, 128, 0.09, 128, interleaved_rope=True, sliding_window=100),
    ],
    ids=["partial-rope", "short-window", "long-window"],
)
def test_sinks_and_sliding_windows(ops, heads):
    tile_tokens = ops.tile_tokens(heads, 128, 3)
    error = attention_error(ops.attend, tile_tokens, heads, "f32", STEPS, sinks=True)
    assert error < TOLERANCE["f32"]


@pytest.mark.parametrize("normed_values", [False, True])
def test_head_norms(ops, normed_values):
    heads = Heads(4, 2, 96, 0.1, 32, interleaved_rope=False, normed_values=normed_values)
    assert attention_error(ops.attend, 8, heads, "f32", STEPS, norms=True) < TOLERANCE["f32"]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_latent_attention(ops, cache_type):
    heads = Heads(40, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)
    error = attention_error(ops.attend, 1, heads, cache_type, [[66, 2], [1, 1]], stale=math.nan)
    assert error < TOLERANCE[cache_type]


@pytest.mark.parametrize("window", [0, 600])
def test_a_long_sequence_is_split_over_the_threads(ops, window):
    heads = Heads(2, 1, 32, 0.3, 32, interleaved_rope=False, sliding_window=window)
    steps = [[800, 0], [1, 1], [3, 2], [1, 0]]  # the short sequence leaves some splits empty
    assert attention_error(ops.attend, 32, heads, "f32", steps, sinks=True) < TOLERANCE["f32"]


@pytest.mark.parametrize("symmetric", [False, True], ids=["image", "encoder"])
def test_tokens_attend_to_later_ones(ops, symmetric):
    window = 9 if symmetric else 100
    heads = Heads(4, 2, 64, 0.1, 64, False, sliding_window=window, symmetric_window=symmetric)
    assert attention_error(ops.attend, 8, heads, "f32", STEPS, ahead=True) < TOLERANCE["f32"]


def test_a_layer_without_keys_reads_the_cache_of_another(ops):
    heads = Heads(4, 2, 32, 0.2, 32, interleaved_rope=False)
    error = attention_error(reading_only(ops.attend), 8, heads, "q8_0", STEPS, norms=True)
    assert error < TOLERANCE["q8_0"]
