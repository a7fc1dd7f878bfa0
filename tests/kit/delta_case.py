"""Feeds random sequences to a delta net's kernels, and compares them with float64."""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pallas_kernels.operands import SequenceTable
from tests.kit.matmul_case import worst_relative_error


def convolution_error(kernel, heads):
    """Returns the largest error of one step's results, and of the inputs that the states keep."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((13, heads.conv_dim), np.float32)
    x[12] = np.nan  # padding
    weight = rng.standard_normal((heads.conv_dim, 4), np.float32)
    states = rng.standard_normal((5, 5, heads.conv_dim), np.float32)  # with room for two drafts
    states[1] = np.nan  # a new sequence takes this slot
    table = np.int32([(0, 2, 5, 3), (2, 6, 9, 0), (8, 1, 3, 4), (9, 3, 0, 1), (12, 0, 0, 0)])
    num_rejected = np.int32([2, 0, 1, 0, 0])
    token_sequences = np.int32([*np.arange(5).repeat(table[:, 1]), 4])
    sequences = SequenceTable(np.int32([12, 4]), table, token_sequences, num_rejected=num_rejected)

    compiled = jax.jit(kernel, static_argnums=(3, 5))
    out, new_states = map(np.asarray, compiled(x, weight, states, heads, sequences, 1e-6))

    errors = [new_states[2] - states[2]]  # no sequence has this slot
    for (first, count, position, slot), rejected in zip(table[:4], num_rejected, strict=False):
        history = states[slot, 2 - rejected : 5 - rejected] if position else np.zeros_like(x[:3])
        inputs = np.vstack([history, x[first : first + count]], dtype=np.float64)
        convolved = (sliding_window_view(inputs, 4, 0) * weight).sum(2)
        expected = (convolved / (1 + np.exp(-convolved))).reshape(count, -1, heads.head_dim)
        queries_and_keys = expected[:, : 2 * heads.num_k_heads]
        queries_and_keys /= np.linalg.norm(queries_and_keys, axis=2, keepdims=True)
        expected[:, : heads.num_k_heads] /= heads.head_dim**0.5
        latest = inputs[-5:]
        errors += [out[first : first + count] - expected, new_states[slot, -len(latest) :] - latest]
    return np.max([np.abs(error).max() for error in errors])


def delta_error(kernel, heads, steps, drafts=False):
    """Returns the worst token's relative error.

    `steps` lists, for each step, the number of new tokens of each sequence. With `drafts`, only a
    sequence's first token in each step changes its stored state.
    """
    rng = np.random.default_rng(0)
    num_slots = len(steps[0])
    padded_tokens = max(map(sum, steps)) + 1
    state_shape = (num_slots, heads.num_v_heads, heads.head_dim, heads.head_dim)
    qkv_shape = (padded_tokens, 2 * heads.num_k_heads + heads.num_v_heads, heads.head_dim)
    states = np.full(state_shape, np.nan, np.float32)  # the kernel must clear a new sequence's
    exact_states = np.zeros(state_shape)
    positions = [0] * num_slots
    compiled = jax.jit(kernel, static_argnums=4)
    errors = []
    for counts in steps:
        qkv = rng.normal(0, heads.head_dim**-0.5, qkv_shape)
        log_decay = -rng.random((padded_tokens, heads.num_v_heads)) / 2
        beta = rng.random((padded_tokens, heads.num_v_heads))
        qkv[sum(counts) :] = np.nan

        rows = []
        num_tokens = 0
        for slot in reversed(range(num_slots)):  # so that a sequence's row is not its slot
            if counts[slot]:
                rows.append((num_tokens, counts[slot], positions[slot], slot))
                num_tokens += counts[slot]
        table = np.int32(rows + [(num_tokens, 0, 0, 0)] * (num_slots - len(rows)))
        sequences = SequenceTable(
            live=np.int32([num_tokens, len(rows)]),
            table=table,
            token_sequences=np.zeros(padded_tokens, np.int32),
            num_kept=np.minimum(table[:, 1], 1) if drafts else None,
        )
        out, states = compiled(*map(np.float32, (qkv, log_decay, beta)), states, heads, sequences)
        out = np.asarray(out)

        for first, count, _, slot in rows:
            num_kept = 1 if drafts else count
            state = exact_states[slot]
            for token in range(first, first + count):
                expected, state = _exact_step(
                    heads, state, qkv[token], log_decay[token], beta[token]
                )
                errors.append(worst_relative_error(out[token].ravel(), expected.ravel()))
                if token < first + num_kept:
                    exact_states[slot] = state
            positions[slot] += num_kept
    return np.max(errors)


def _exact_step(heads, state, qkv, log_decay, beta):
    """Returns one token's output and the state after it."""
    q, k, v = np.split(qkv, [heads.num_k_heads, 2 * heads.num_k_heads])
    q, k = (np.tile(x, (heads.num_v_heads // heads.num_k_heads, 1)) for x in (q, k))
    state = state * np.exp(log_decay)[:, None, None]
    correction = v - np.einsum("hk,hkv->hv", k, state)
    state = state + np.einsum("h,hk,hv->hkv", beta, k, correction)
    return np.einsum("hk,hkv->hv", q, state), state
