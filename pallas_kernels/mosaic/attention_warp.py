"""One warp's part of FlashAttention: S = Q K^T, the online softmax, and O += P V.

Keys and values are read from shared memory. Queries, scores and outputs stay in registers, as `mma`
fragments. The queries come scaled so that scores are in base 2, and the softmax can use `exp2`.

In each tile of 16 queries, a thread holds queries `quad` and `quad` + 8. These are its *rows*, so
row i is in query tile i // 2.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu_sizes import THREADS, WARP_SIZE, WARPS
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.attention_merge import INITIAL_MAX, MASKED_SCORE
from pallas_kernels.mosaic.half2 import floats_to_half2
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_words

QueryFragments = list[list[list[Word]]]  # [query tile][16 features][register]
Accumulators = list[list[list[jax.Array]]]  # [query tile][8 keys or features][register]


@dataclass(frozen=True)
class BlockQueries:
    """A block's queries. Those of a token tile are numbered token by token, then head by head."""

    kv_head: jax.Array
    first: jax.Array  # the block's first query within the token tile
    count: jax.Array
    first_token: jax.Array  # the token tile's first token, within the step
    first_position: jax.Array  # that token's position in its sequence
    last_position: jax.Array
    horizon: jax.Array | None  # every token also sees the keys up to here, as within an image


class SoftmaxState(NamedTuple):
    """The running state of the online softmax: FlashAttention's m, l and O."""

    row_max: list[jax.Array]
    row_sum: list[jax.Array]  # over this thread's keys only; the quad adds them up at the end
    outputs: Accumulators


def _row_registers(fragment: list[jax.Array], row: int) -> list[jax.Array]:
    """The two registers of an accumulator fragment that belong to one of the thread's rows."""
    first = row % 2 * 2
    return fragment[first : first + 2]


class AttentionWarp:
    def __init__(
        self, threads: Threads, layout: AttentionLayout, queries: BlockQueries, shared: Ref
    ) -> None:
        self._threads = threads
        self._layout = layout
        self._queries = queries
        self._shared = shared
        self._warp = threads.warp()
        self._lane = threads.lane()
        self._lane_in_quad = threads.lane_in_quad()
        # The warps lie side by side along one axis, and all start at 0 along the other two.
        position = {axis: threads.per_thread(0) for axis in ("queries", "keys", "features")}
        position[layout.warp_axis] = self._warp
        self._first_key = position["keys"] * layout.warp_keys
        self._first_feature = position["features"] * layout.warp_head_dim
        self._first_v_feature = position["features"] * layout.warp_v_head_dim
        first_row = position["queries"] * 16 * layout.query_tiles + (self._lane >> 2)
        self._rows = [first_row + 8 * i for i in range(2 * layout.query_tiles)]
        # Rows past the block's last query repeat that query.
        self.clamped_rows = [jnp.minimum(row, queries.count - 1) for row in self._rows]
        # Whether the warps' shares of the features reach past the end of a head.
        self._has_padded_features = layout.heads.head_dim % layout.warp_head_dim != 0

    def load_queries(self, memory: Ref, row_starts: list[Word]) -> QueryFragments:
        """Loads float16 queries as A fragments, given the word at which each row starts."""
        threads, head_dim = self._threads, self._layout.heads.head_dim

        def load_pair(row_start: Word, offset: int) -> Word:
            feature = self._first_feature + offset + 2 * self._lane_in_quad
            if not self._has_padded_features:
                return threads.load(memory, row_start + (feature >> 1))[0]
            (pair,) = threads.load(memory, row_start + (jnp.minimum(feature, head_dim - 2) >> 1))
            return jnp.where(feature < head_dim, pair, 0)

        def load_fragment(query_tile: int, first_feature: int) -> list[Word]:
            starts = row_starts[2 * query_tile : 2 * query_tile + 2]
            return [load_pair(start, first_feature + half) for half in (0, 8) for start in starts]

        features = range(0, self._layout.warp_head_dim, 16)
        return [
            [load_fragment(query_tile, feature) for feature in features]
            for query_tile in range(self._layout.query_tiles)
        ]

    def initial_state(self) -> SoftmaxState:
        threads, layout = self._threads, self._layout
        zero_fragment = [threads.per_thread(0, jnp.float32)] * 4
        return SoftmaxState(
            row_max=[threads.per_thread(INITIAL_MAX, jnp.float32)] * len(self._rows),
            row_sum=[threads.per_thread(0, jnp.float32)] * len(self._rows),
            outputs=[[zero_fragment] * (layout.warp_v_head_dim // 8)] * layout.query_tiles,
        )

    def attend(
        self,
        q_fragments: QueryFragments,
        state: SoftmaxState,
        *,
        first_key: jax.Array,
        stage_start: jax.Array,
    ) -> SoftmaxState:
        """Adds one stage to the state. Its keys start at position `first_key` of the sequence."""
        threads, layout, queries = self._threads, self._layout, self._queries
        scores = self._multiply_by_keys(q_fragments, stage_start)
        if layout.warp_axis == "features":
            scores = self._sum_over_warps(scores)
        # Only a stage on the causal diagonal, or at the window's edge, pays for the mask.
        needs_mask = first_key + layout.stage_keys - 1 > queries.first_position
        if layout.heads.sliding_window:
            needs_mask |= first_key + layout.heads.sliding_window <= queries.last_position
        scores = lax.cond(needs_mask, lambda: self._mask(scores, first_key), lambda: scores)

        row_max, row_sum, rescales, probabilities = [], [], [], []
        for row, (old_max, old_sum) in enumerate(zip(state.row_max, state.row_sum, strict=True)):
            row_scores = [x for fragment in scores[row // 2] for x in _row_registers(fragment, row)]
            new_max = threads.reduce_lanes(reduce(jnp.maximum, row_scores, old_max), jnp.maximum, 4)
            exponentials = [jnp.exp2(score - new_max) for score in row_scores]
            rescale = jnp.exp2(old_max - new_max)
            probabilities.append(floats_to_half2(threads, exponentials))
            row_max.append(new_max)
            row_sum.append(sum(exponentials, old_sum * rescale))
            rescales.append(rescale)

        def rescaled(fragment: list[jax.Array], query_tile: int) -> list[jax.Array]:
            return [value * rescales[2 * query_tile + i // 2] for i, value in enumerate(fragment)]

        outputs = [
            [rescaled(fragment, query_tile) for fragment in fragments]
            for query_tile, fragments in enumerate(state.outputs)
        ]
        self._accumulate_values(outputs, probabilities, stage_start)
        return SoftmaxState(row_max, row_sum, outputs)

    def store_partials(self, state: SoftmaxState) -> None:
        """Writes the warp's partial results to shared memory, as `merge_partials` reads them."""
        threads, layout = self._threads, self._layout
        first_slot = self._warp * layout.block_queries if layout.warp_axis == "keys" else 0
        writes_statistics = (self._lane_in_quad == 0) & (self._first_v_feature == 0)
        for i, row in enumerate(self._rows):
            start = (first_slot + row) * layout.partial_words
            row_sum = threads.reduce_lanes(state.row_sum[i], jnp.add, 4)
            statistics = as_words([state.row_max[i], row_sum])
            index = start + layout.heads.v_head_dim
            threads.store(self._shared, index, statistics, where=writes_statistics)
            for octet, fragment in enumerate(state.outputs[i // 2]):
                words = as_words(_row_registers(fragment, i))
                index = start + self._first_v_feature + 2 * self._lane_in_quad + 8 * octet
                threads.store(self._shared, index, words)

    def _multiply_by_keys(
        self, q_fragments: QueryFragments, stage_start: jax.Array
    ) -> Accumulators:
        """S = Q K^T. One `ldmatrix` reads 16 features of 16 keys, which is two B fragments."""
        threads, layout, lane = self._threads, self._layout, self._lane
        key_octets = layout.warp_keys // 8
        zero_fragment = [threads.per_thread(0, jnp.float32)] * 4
        scores = [[zero_fragment] * key_octets for _ in q_fragments]
        key = self._first_key + (lane >> 4) * 8 + (lane & 7)
        row_start = stage_start + key * layout.row_words + (lane >> 3 & 1) * 4
        for k, octet in product(range(layout.warp_head_dim // 16), range(0, key_octets, 2)):
            feature = self._first_feature
            if self._has_padded_features:
                # Past the head's end its last features are read again, and the queries are zero.
                feature = jnp.minimum(feature, layout.heads.head_dim - 16 - 16 * k)
            offset = 8 * octet * layout.row_words + 8 * k
            keys = threads.ldmatrix(self._shared, row_start + (feature >> 1), offset=offset)
            for acc, q in zip(scores, q_fragments, strict=True):
                acc[octet] = threads.mma(acc[octet], q[k], keys[:2])
                acc[octet + 1] = threads.mma(acc[octet + 1], q[k], keys[2:])
        return scores

    def _sum_over_warps(self, scores: Accumulators) -> Accumulators:
        """Adds up the scores of warps that hold different features. Every warp gets the totals."""
        threads, layout = self._threads, self._layout
        start = layout.num_stages * layout.stage_words
        fragments = [fragment for query_tile in scores for fragment in query_tile]
        for i, fragment in enumerate(fragments):
            index = start + 4 * (i * THREADS + threads.index())
            threads.store(self._shared, index, as_words(fragment))
        threads.syncthreads()

        def total(i: int) -> list[jax.Array]:
            offsets = [start + 4 * (i * THREADS + WARP_SIZE * warp) for warp in range(WARPS)]
            by_warp = [
                threads.load(self._shared, 4 * self._lane, 4, offset=offset) for offset in offsets
            ]
            return [reduce(jnp.add, map(as_float, words)) for words in zip(*by_warp, strict=True)]

        key_octets = layout.stage_keys // 8
        return [
            [total(query_tile * key_octets + octet) for octet in range(key_octets)]
            for query_tile in range(layout.query_tiles)
        ]

    def _mask(self, scores: Accumulators, first_key: jax.Array) -> Accumulators:
        """Applies the causal mask and the sliding window.

        Positions are taken relative to the thread's first key, so each register's key is constant.
        """
        queries, heads = self._queries, self._layout.heads
        thread_key = first_key + self._first_key + 2 * self._lane_in_quad
        masked = [[list(fragment) for fragment in query_tile] for query_tile in scores]
        for i, row in enumerate(self.clamped_rows):
            token = lax.div(queries.first + row, heads.queries_per_kv)
            query_position = queries.first_position + token - thread_key
            last_visible = query_position
            if queries.horizon is not None:
                last_visible = jnp.maximum(query_position, queries.horizon - thread_key)
            if heads.symmetric_window:
                last_visible = jnp.minimum(last_visible, query_position + heads.sliding_window - 1)
            for (octet, fragment), key_in_pair in product(enumerate(masked[i // 2]), range(2)):
                key = 8 * octet + key_in_pair
                is_visible = last_visible >= key
                if heads.sliding_window:
                    is_visible &= query_position < key + heads.sliding_window
                register = i % 2 * 2 + key_in_pair
                fragment[register] = jnp.where(is_visible, fragment[register], MASKED_SCORE)
        return masked

    def _accumulate_values(
        self, outputs: Accumulators, probabilities: list[list[Word]], stage_start: jax.Array
    ) -> None:
        """O += P V, in place. `probabilities` is [row][8 keys], already in A-fragment order."""
        threads, layout, heads = self._threads, self._layout, self._layout.heads
        # With MLA there is no separate plane of values: they are the last features of the keys.
        value_row = (heads.planes - 1) * layout.stage_keys + self._first_key + (self._lane & 15)
        feature = heads.head_dim - heads.v_head_dim + self._first_v_feature + (self._lane >> 4) * 8
        index = stage_start + value_row * layout.row_words + (feature >> 1)
        key_octets = range(0, layout.warp_keys // 8, 2)
        feature_octets = range(0, layout.warp_v_head_dim // 8, 2)
        for k, octet in product(key_octets, feature_octets):
            offset = 8 * k * layout.row_words + 4 * octet
            values = threads.ldmatrix(self._shared, index, offset=offset, transposed=True)
            for query_tile, acc in enumerate(outputs):
                upper, lower = probabilities[2 * query_tile : 2 * query_tile + 2]
                a = [upper[k], lower[k], upper[k + 1], lower[k + 1]]
                acc[octet] = threads.mma(acc[octet], a, values[:2])
                acc[octet + 1] = threads.mma(acc[octet + 1], a, values[2:])
