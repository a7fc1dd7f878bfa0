"""Samples the next token on the device, without sorting the vocabulary.

The filters act on the model's own distribution, in the order top-k, top-p, min-p. Temperature then
reshapes what is left. Each filter is a threshold on a token's odds, which are its probability
divided by that of the likeliest token.

docs/extending.md says how to add a sampler.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.runner.sampling_metadata import NAN_TOKEN, RowSettings
from pallas_kernels.operands import running_total

_CHUNK_SIZE = 256  # tokens whose weights are summed together before one is picked
_MIN_ODDS = 1e-30
_MIN_TEMPERATURE = 1e-6
_LOG_TOLERANCE = 1e-6
_THRESHOLD_BITS = 30  # every float32 from 0 to 1 fits in so many bits


def sample(logits: jax.Array, settings: RowSettings) -> jax.Array:
    """Returns a token for each row of `logits` [rows, vocab_size], or NAN_TOKEN."""
    vocab_size = logits.shape[1]
    max_logit = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(1, keepdims=True)
    is_random = settings.temperature > 0

    def greedy() -> jax.Array:
        return jnp.where(logits == max_logit, jnp.arange(vocab_size), vocab_size).min(1)

    def random() -> jax.Array:
        log_odds = logits - max_logit
        kept = _filter(log_odds, settings, is_random)
        temperature = jnp.maximum(settings.temperature, _MIN_TEMPERATURE)[:, None]
        weights = jnp.where(kept, jnp.exp(log_odds / temperature), 0)
        tokens = _sample_categorical(weights, settings.uniform)
        return lax.cond(
            is_random.all(), lambda: tokens, lambda: jnp.where(is_random, tokens, greedy())
        )

    is_finite = jnp.isfinite(max_logit[:, 0])
    return jnp.where(is_finite, lax.cond(is_random.any(), random, greedy), NAN_TOKEN)


class _Quota(NamedTuple):
    """A filter keeps the tokens with the best odds until their weights add up to `total`."""

    odds: jax.Array  # [rows, vocab_size]
    weights: jax.Array  # [rows, vocab_size]
    total: jax.Array  # [rows]


def _filter(log_odds: jax.Array, settings: RowSettings, is_random: jax.Array) -> jax.Array:
    """Returns whether each token passes all the filters, as bool [rows, vocab_size]."""
    top_k = settings.top_k.astype(jnp.int32)

    def top_k_quota() -> _Quota:
        return _Quota(odds=jnp.exp(log_odds), weights=jnp.ones_like(log_odds), total=top_k)

    def top_p_quota() -> _Quota:
        odds = jnp.where(jnp.exp(log_odds) >= top_k_threshold, jnp.exp(log_odds), 0)
        return _Quota(odds=odds, weights=odds, total=settings.top_p * odds.sum(1))

    top_k_threshold = _find_threshold(is_random & (top_k > 0), top_k_quota)
    top_p_threshold = _find_threshold(is_random & (settings.top_p < 1), top_p_quota)
    threshold = jnp.maximum(jnp.maximum(top_k_threshold, top_p_threshold), settings.min_p[:, None])
    # A threshold equals the odds of some token, which must not be lost to the logarithm's rounding.
    log_threshold = jnp.log(jnp.maximum(threshold, _MIN_ODDS))
    return log_odds >= log_threshold * (1 + _LOG_TOLERANCE) - _LOG_TOLERANCE


def _find_threshold(enabled: jax.Array, make_quota: Callable[[], _Quota]) -> jax.Array:
    """Returns the highest threshold, at most 1, that meets each row's quota, as [rows, 1].

    It is 0 in rows that are not `enabled`. If no row is, the quota is not even computed.
    """
    zeros = jnp.zeros((len(enabled), 1))

    def search(bits_per_round: int) -> jax.Array:
        """Non-negative floats are ordered as their bits are, so this finds bits from the top."""
        quota = make_quota()

        def refine(round_index: jax.Array, found: jax.Array) -> jax.Array:
            shift = _THRESHOLD_BITS - bits_per_round * (round_index + 1)
            candidates = found + (jnp.arange(1, 1 << bits_per_round) << shift)
            thresholds = lax.bitcast_convert_type(candidates, jnp.float32)[..., None]
            kept = jnp.where(quota.odds[:, None] >= thresholds, quota.weights[:, None], 0)
            meets_quota = kept.sum(2) >= quota.total[:, None]
            return jnp.where(meets_quota, candidates, found).max(1, keepdims=True)

        num_rounds = _THRESHOLD_BITS // bits_per_round
        bits = lax.fori_loop(
            0, num_rounds, refine, zeros.astype(jnp.int32), unroll=bits_per_round > 1
        )
        threshold = jnp.minimum(lax.bitcast_convert_type(bits, jnp.float32), 1)
        return jnp.where(enabled[:, None], threshold, 0)

    def search_on_this_platform() -> jax.Array:
        # A CPU bisects. A GPU is faster if it tries many thresholds in each of a few launches.
        return lax.platform_dependent(cpu=partial(search, 1), default=partial(search, 5))

    return lax.cond(enabled.any(), search_on_this_platform, lambda: zeros)


def _sample_categorical(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """Inverts the cumulative weights: first among chunks of tokens, then within one chunk."""
    padded = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % _CHUNK_SIZE)))
    chunks = padded.reshape(len(weights), -1, _CHUNK_SIZE)
    chunk_weights = chunks.sum(2)
    chunk, remainder = _search_cumulative(chunk_weights, uniform * chunk_weights.sum(1))
    offset, _ = _search_cumulative(chunks[jnp.arange(len(chunks)), chunk], remainder)
    return chunk * _CHUNK_SIZE + offset


def _search_cumulative(weights: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the last entry that starts at or before `target`, and how far into it that lies.

    Entries without weight are skipped, so rounding can never pick one.
    """
    shifted = jnp.pad(weights, ((0, 0), (1, 0)))[:, :-1]
    starts = lax.platform_dependent(shifted, cpu=partial(jnp.cumsum, axis=1), default=running_total)
    reached = (weights > 0) & (starts <= target[:, None])
    index = jnp.where(reached, jnp.arange(weights.shape[1]), 0).max(1)
    return index, target - starts[jnp.arange(len(index)), index]
