"""Feeds random sequences to the kernels of recurrent layers, and compares them with float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pallas_kernels.conv_form import ConvForm
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import SequenceTable
from tests.kit.matmul_case import worst_relative_error

# The form, the channels, the kernel size, and whether there is a bias.
CONVOLUTIONS = {
    "delta-net-32": (ConvForm(normed_heads=DeltaHeads(1, 2, 32), epsilon=1e-6), 128, 4, False),
    "delta-net-128": (ConvForm(normed_heads=DeltaHeads(1, 3, 128), epsilon=1e-6), 640, 4, False),
    "mamba": (ConvForm(first_column=64), 160, 4, True),
    "lfm2": (ConvForm(gated=True), 128, 3, False),
}


def convolution_error(kernel, form, channels, kernel_size, has_bias):
    """Returns the largest error of one step's results, and of the inputs that the states keep."""
    rng = np.random.default_rng(0)
    max_lag = kernel_size - 1
    used_columns = channels * (3 if form.gated else 1)
    x = np.full((13, form.first_column + used_columns + 3), np.nan, np.float32)
    used = x[:12, form.first_column : -3]  # the last row is padding
    used[:] = rng.standard_normal(used.shape)
    b, c, values = np.split(np.float64(used), 3, 1) if form.gated else (1, None, np.float64(used))
    weight = rng.standard_normal((channels, kernel_size), np.float32)
    bias = rng.standard_normal(channels, np.float32) if has_bias else None
    states = rng.standard_normal((5, max_lag + 2, channels), np.float32)  # with room for two drafts
    states[1] = np.nan  # a new sequence takes this slot
    table = np.int32([(0, 1, 5, 3), (1, 7, 9, 0), (8, 1, 3, 4), (9, 3, 0, 1), (12, 0, 0, 0)])
    num_rejected = np.int32([2, 0, 1, 0, 0])
    token_sequences = np.int32([*np.arange(5).repeat(table[:, 1]), 4])
    sequences = SequenceTable(np.int32([12, 4]), table, token_sequences, num_rejected=num_rejected)

    compiled = jax.jit(kernel, static_argnums=3)
    out, new_states = map(np.asarray, compiled(x, weight, states, form, sequences, bias))

    errors = [new_states[2] - states[2]]  # no sequence has this slot
    for (first, count, position, slot), rejected in zip(table[:4], num_rejected, strict=False):
        tokens = slice(first, first + count)
        history = states[slot, 2 - rejected :][:max_lag]
        inputs = np.vstack([history if position else np.zeros_like(history), (b * values)[tokens]])
        sums = (sliding_window_view(inputs, kernel_size, 0) * weight).sum(2)
        sums += bias if has_bias else 0
        expected = sums * c[tokens] if form.gated else _silu(sums)
        if heads := form.normed_heads:
            by_head = expected.reshape(count, -1, heads.head_dim)
            queries_and_keys = by_head[:, : 2 * heads.num_k_heads]
            queries_and_keys /= np.linalg.norm(queries_and_keys, axis=2, keepdims=True)
            by_head[:, : heads.num_k_heads] /= heads.head_dim**0.5
        latest = inputs[-(max_lag + 2) :]
        errors += [out[tokens] - expected, new_states[slot, -len(latest) :] - latest]
    return np.max([np.abs(error).max() for error in errors])


def _silu(x):
    return x / (1 + np.exp(-x))


def delta_error(kernel, heads, steps, drafts=False):
    """Returns the worst token's relative error. `_recurrence_error` describes the arguments."""

    def random_inputs(rng, num_tokens):
        qkv_shape = (num_tokens, 2 * heads.num_k_heads + heads.num_v_heads, heads.head_dim)
        decay, beta = rng.random((2, num_tokens, heads.num_v_heads))
        return rng.normal(0, heads.head_dim**-0.5, qkv_shape), -decay / 2, beta

    return _recurrence_error(
        lambda states, sequences, *inputs: kernel(*inputs, states, heads, sequences),
        partial(_exact_step, heads),
        random_inputs,
        (heads.num_v_heads, heads.head_dim, heads.head_dim),
        steps,
        drafts,
    )


def scan_error(kernel, heads, steps, drafts=False):
    """The same for `selective_scan`."""
    a = -np.geomspace(0.01, 8, heads.num_heads, dtype=np.float32)
    d = np.linspace(-1, 2, heads.num_heads, dtype=np.float32)

    def random_inputs(rng, num_tokens):
        xbc = rng.standard_normal((num_tokens, heads.conv_dim))
        z = rng.standard_normal((num_tokens, heads.inner_size + 3))
        return xbc, rng.random((num_tokens, heads.num_heads)), z

    def run(states, sequences, xbc, dt, z):
        return kernel(xbc, dt, states, heads, sequences, a=jnp.asarray(a), d=jnp.asarray(d), z=z)

    def exact_step(state, xbc, dt, z):
        x = xbc[: heads.inner_size].reshape(heads.num_heads, -1)
        by_group = xbc[heads.inner_size :].reshape(2, heads.num_groups, -1)
        b, c = by_group.repeat(heads.num_heads // heads.num_groups, axis=1)
        state = state * np.exp(dt * a)[:, None, None] + np.einsum("h,hn,hp->hnp", dt, b, x)
        y = np.einsum("hn,hnp->hp", c, state) + d[:, None] * x
        return y.ravel() * _silu(z[: heads.inner_size]), state

    state_shape = (heads.num_heads, heads.state_size, heads.head_dim)
    return _recurrence_error(run, exact_step, random_inputs, state_shape, steps, drafts)


def _recurrence_error(run, exact_step, random_inputs, state_shape, steps, drafts):
    """Returns the worst token's relative error.

    `steps` lists, for each step, the number of new tokens of each sequence. With `drafts`, only a
    sequence's first token in each step changes its stored state.
    """
    rng = np.random.default_rng(0)
    num_slots = len(steps[0])
    padded_tokens = max(map(sum, steps)) + 1
    exact_states = np.zeros((num_slots, *state_shape))
    states = np.full_like(exact_states, np.nan, np.float32)  # the kernel must clear a new one
    positions = [0] * num_slots
    compiled = jax.jit(run)
    errors = []
    for counts in steps:
        inputs = random_inputs(rng, padded_tokens)
        inputs[0][sum(counts) :] = np.nan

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
        out, states = compiled(states, sequences, *map(np.float32, inputs))
        out = np.asarray(out)

        for first, count, _, slot in rows:
            num_kept = 1 if drafts else count
            state = exact_states[slot]
            for token in range(first, first + count):
                expected, state = exact_step(state, *(x[token] for x in inputs))
                errors.append(worst_relative_error(out[token].ravel(), expected.ravel()))
                if token < first + num_kept:
                    exact_states[slot] = state
            positions[slot] += num_kept
    return np.max(errors)


def _exact_step(heads, state, qkv, log_decay, beta):
    """Returns one token's output and the state after it."""
    q, k, v = np.split(qkv, [heads.num_k_heads, 2 * heads.num_k_heads])
    times = heads.values_per_key
    q, k = (x.repeat(times, 0) if heads.grouped else np.tile(x, (times, 1)) for x in (q, k))
    state = state * np.exp(log_decay)[:, None, None]
    correction = v - np.einsum("hk,hkv->hv", k, state)
    state = state + np.einsum("h,hk,hv->hkv", beta, k, correction)
    return np.einsum("hk,hkv->hv", q, state), state
