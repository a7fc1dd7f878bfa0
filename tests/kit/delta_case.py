"""Feeds random sequences to a `delta_rule` kernel in steps, and compares it with float64."""

import jax
import numpy as np

from pallas_kernels.operands import SequenceTable
from tests.kit.matmul_case import worst_relative_error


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
