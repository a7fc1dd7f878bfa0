"""Feeds random sequences to the kernels of sparse attention, and compares them with float64."""

import jax
import numpy as np

from tests.kit.attention_case import AttentionCase, attention_error, slots


def selected_attention_error(attend, tile_tokens, heads, cache_type, steps, top_k):
    """`attention_error`, where each token attends to a random `top_k` of the keys that it sees."""
    length = np.sum(steps, 0).max()
    rng = np.random.default_rng(1)
    selected = np.minimum(np.arange(top_k), np.arange(length)[:, None])  # positions, by position
    for position in range(top_k, length):
        selected[position] = rng.permutation(position + 1)[:top_k]
    options = {"stale": np.nan, "selected": selected}
    return attention_error(attend, tile_tokens, heads, cache_type, steps, **options)


def selection_error(select_keys, tile_tokens, heads, cache_type, steps, top_k):
    """How far the worst selected key scores below one left out, relative to the scores' spread.

    It asserts all that rounding cannot change. With one head, half of the keys score exactly 0.
    """
    case = AttentionCase(heads, cache_type, steps, stale=np.nan)
    rng = np.random.default_rng(1)
    weights = [rng.standard_normal((len(x), heads.num_heads), np.float32) for x in case.inputs]
    scores = []
    for x, head_weights in zip(case.inputs, weights, strict=True):
        q, k, _ = case.rotate_and_split(x)
        scores.append(np.einsum("th,ths->ts", head_weights, np.maximum(q @ k[:, 0].T, 0)))

    compiled = jax.jit(select_keys, static_argnums=(2, 5))
    cache = case.cache
    worst = 0.0
    for step in case.steps(tile_tokens):
        places = list(zip(step.sequences, step.positions, strict=True))
        head_weights = np.stack([weights[sequence][position] for sequence, position in places])
        step.qkv[step.positions < top_k, : -heads.head_dim] = np.nan
        selection, cache = compiled(step.qkv, cache, heads, step.metadata, head_weights, top_k)
        rows = np.asarray(selection)[: step.num_tokens]
        for row, (sequence, position) in zip(rows, places, strict=False):
            visible = slots(case.page_table[sequence], np.arange(position + 1))
            if position < top_k:
                assert row.tolist() == visible[np.minimum(np.arange(top_k), position)].tolist()
                continue
            is_selected = np.isin(visible, row)
            assert is_selected.sum() == top_k
            own = scores[sequence][position, : position + 1]
            worst = max(worst, (own[~is_selected].max() - own[is_selected].min()) / np.ptp(own))
            if cache_type == "f32" and heads.num_heads == 1:
                ties = is_selected[own == 0].tolist()
                assert ties == sorted(ties, reverse=True)  # the earlier keys win
    return worst
