"""Sequences fed to a `delta_rule` kernel in steps, beside a float64 token-by-token answer."""

import jax
import numpy as np

from pallas_kernels.operands import SequenceTable


def delta_error(kernel, heads, steps, drafts=False):
    """The worst token's relative error. `steps` is as for `attention_error`.

    With `drafts`, all but the first of a run's tokens leave its state as it was.
    """
    rng, slots = np.random.default_rng(0), len(steps[0])
    states = np.full((slots, heads.num_v_heads, heads.head_dim, heads.head_dim), np.nan, np.float32)
    exact, done, errors = np.zeros(states.shape), [0] * slots, []
    run, tokens = jax.jit(kernel, static_argnums=4), max(map(sum, steps)) + 1
    for counts in steps:
        qkv = rng.normal(
            0,
            heads.head_dim**-0.5,
            (tokens, 2 * heads.num_k_heads + heads.num_v_heads, heads.head_dim),
        )
        log_decay = -rng.random((tokens, heads.num_v_heads)) / 2
        beta = rng.random((tokens, heads.num_v_heads))
        qkv[sum(counts) :] = np.nan
        active = [s for s in reversed(range(slots)) if counts[s]]
        starts = np.cumsum([0] + [counts[s] for s in active])
        table = [(first, counts[s], done[s], s) for first, s in zip(starts, active, strict=False)]
        padded = np.int32(table + [(starts[-1], 0, 0, 0)] * (slots - len(active)))
        kept = np.minimum(padded[:, 1], 1) if drafts else None
        runs = SequenceTable(
            np.int32([starts[-1], len(active)]), padded, np.zeros(tokens, np.int32), kept
        )
        out, states = run(*map(np.float32, (qkv, log_decay, beta)), states, heads, runs)
        out = np.asarray(out)
        for first, count, _, s in table:
            for t in range(first, first + count):
                q, k, v = np.split(qkv[t], [heads.num_k_heads, 2 * heads.num_k_heads])
                q, k = (np.tile(x, (heads.num_v_heads // heads.num_k_heads, 1)) for x in (q, k))
                exact[s] *= np.exp(log_decay[t])[:, None, None]
                error = v - np.einsum("hk,hkv->hv", k, exact[s])
                exact[s] += np.einsum("h,hk,hv->hkv", beta[t], k, error)
                expected = np.einsum("hk,hkv->hv", q, exact[s])
                errors.append(np.linalg.norm(out[t] - expected) / np.linalg.norm(expected))
                if t == first:
                    after_one = exact[s].copy()
            exact[s] = after_one if drafts else exact[s]
            done[s] += 1 if drafts else count
    return np.max(errors)
