"""The inner kernel of attention: adds one page of keys and values to some queries' online softmax.

It runs on one thread, and takes the queries four at a time. For those it computes the page's
scores, turns them into weights, and adds the weighted values to each query's output.
"""

from dataclasses import dataclass

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, I32, Function, Value, vector
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.kv_page import FloatPage
from llmdeploy.ops.cpu.sizes import LINE_BYTES, MAX_LANES, query_state_bytes
from pallas_kernels.heads import PAGE_SIZE

INITIAL_MAX = -1e30  # finite, so that a page without a visible key makes no NaN
_MASKED_SCORE = 2 * INITIAL_MAX  # far enough below even that to get a weight of 0
QUERIES_AT_ONCE = 4  # whose sums stay in registers
_FEATURES_AT_ONCE = 2  # in each turn of the loop that computes scores
_SCORES_BYTES = F32_BYTES * PAGE_SIZE  # of one query


def sum_lanes(isa: InstructionSet) -> int:
    """The floats that each query sums at a time: four registers with AVX-512, else two."""
    registers = 4 if isa.lanes == MAX_LANES else 2
    return registers * isa.lanes


@dataclass(frozen=True)
class QueryState:
    """One query and its online softmax, in memory. Each property is the address of a field."""

    start: Value
    head_dim: int

    @classmethod
    def in_array(cls, array: Value, index: Value, head_dim: int) -> QueryState:
        return cls(array + index * query_state_bytes(head_dim), head_dim)

    @property
    def query(self) -> Value:
        """float32 [head_dim], after RoPE and times the scores' scale."""
        return self._field(arrays=0)

    @property
    def output(self) -> Value:
        """float32 [v_head_dim]: the weighted sum of the values so far, not yet normalized."""
        return self._field(arrays=1)

    @property
    def weight_sums(self) -> Value:
        """A float32 vector whose lanes add up to the softmax's denominator so far."""
        return self._field(arrays=2)

    @property
    def max_score(self) -> Value:
        """float32: the largest score so far. A key's weight is exp(score - max_score)."""
        return self._field(arrays=2, offset=LINE_BYTES)

    @property
    def position(self) -> Value:
        """int32: the query's position in its sequence."""
        return self._field(arrays=2, offset=LINE_BYTES + 4)

    @property
    def last_visible(self) -> Value:
        """int32: the position of the last key that it attends to."""
        return self._field(arrays=2, offset=LINE_BYTES + 8)

    def _field(self, arrays: int, offset: int = 0) -> Value:
        """The address `offset` bytes after so many float32 arrays [head_dim]."""
        return self.start + (arrays * F32_BYTES * self.head_dim + offset)


@dataclass(frozen=True)
class AttendPage(jit.Unit):
    """The function (query states, number of queries, keys, values, first position, next page).

    The queries are in the order of their positions. Keys and values are those of a `FloatPage`,
    whose first token is at the given position. The next page is only prefetched.
    """

    head_dim: int
    v_head_dim: int
    sliding_window: int
    encoding: str  # of the `FloatPage`
    cache_bits: int  # of a feature in the cache, and so in the next page
    planes: int

    def emit(self, module: ir.Module) -> None:
        fn = Function(module, self.symbol, arity=6)
        states, num_queries, keys, values, page_position, next_page = fn.args
        page = FloatPage(keys, values, self.encoding, self.head_dim)
        with fn.loop(num_queries, step=QUERIES_AT_ONCE) as first:
            for count in range(1, QUERIES_AT_ONCE + 1):  # each count has code of its own
                with fn.when((num_queries - first).at_most(QUERIES_AT_ONCE).equals(count)):
                    queries = [
                        QueryState.in_array(states, first + i, self.head_dim) for i in range(count)
                    ]
                    self._attend(queries, page, page_position, next_page)
        fn.finish()

    def _attend(
        self, queries: list[QueryState], page: FloatPage, page_position: Value, next_page: Value
    ) -> None:
        fn = page_position.fn
        num_visible = fn.load_int32(queries[-1].last_visible, 0) - page_position + 1
        with fn.when(num_visible > 0):
            scores = fn.stack(_SCORES_BYTES * len(queries))
            self._compute_scores(queries, page, scores, next_page)
            rescales = [
                self._update_softmax(query, scores + _SCORES_BYTES * i, page_position)
                for i, query in enumerate(queries)
            ]
            self._add_values(
                queries,
                page,
                weights=scores,
                rescales=rescales,
                num_keys=num_visible.at_most(PAGE_SIZE),
                next_page=next_page,
            )

    def _prefetch(self, page: Value, first_element: Value, num_elements: int) -> None:
        """Prefetches as much of the next page as is being read of this, to keep memory busy."""
        for line in range(0, num_elements * self.cache_bits // 8, LINE_BYTES):
            page.fn.prefetch(page + ((first_element * self.cache_bits) >> 3) + line)

    def _compute_scores(
        self, queries: list[QueryState], page: FloatPage, scores: Value, next_page: Value
    ) -> None:
        """Writes float32 scores[queries, PAGE_SIZE]."""
        fn = scores.fn
        lanes = sum_lanes(self.isa)
        # A lone query alternates between two sums, to hide the latency of each.
        num_sums = 2 if len(queries) == 1 else 1
        with fn.loop(PAGE_SIZE, step=lanes) as first_key:
            sums = [[fn.variable(vector(F32, lanes)) for _ in range(num_sums)] for _ in queries]
            with fn.loop(self.head_dim, step=_FEATURES_AT_ONCE) as feature:
                elements_read = first_key * self.head_dim + feature * lanes
                self._prefetch(next_page, elements_read, _FEATURES_AT_ONCE * lanes)
                for i in range(_FEATURES_AT_ONCE):
                    k = page.load_keys(feature + i, first_key, lanes)
                    for query, query_sums in zip(queries, sums, strict=True):
                        q = fn.load(query.query + F32_BYTES * (feature + i), F32)
                        query_sums[i % num_sums].add(k * q)
            for row, query_sums in enumerate(sums):
                score = query_sums[0].get()
                if num_sums == 2:
                    score += query_sums[1].get()
                fn.store(scores + F32_BYTES * (first_key + row * PAGE_SIZE), score)

    def _update_softmax(self, query: QueryState, scores: Value, page_position: Value) -> Value:
        """Masks scores and turns them into weights in place. Returns the factor for older sums."""
        fn = scores.fn
        lanes = self.isa.lanes
        offsets = fn.constant(vector(I32, PAGE_SIZE), list(range(PAGE_SIZE)))
        key_positions = page_position.to(I32) + offsets
        is_visible = key_positions <= fn.load(query.last_visible, I32)
        if self.sliding_window:
            is_visible &= fn.load(query.position, I32) - key_positions < self.sliding_window
        masked = is_visible.select(fn.load(scores, vector(F32, PAGE_SIZE)), _MASKED_SCORE)
        old_max = fn.load(query.max_score, F32)
        new_max = masked.reduce_lanes(Value.at_least).at_least(old_max)
        weights = (masked - new_max).exp()
        rescale = (old_max - new_max).exp()
        weight_sums = fn.load(query.weight_sums, vector(F32, lanes)) * rescale
        for i in range(0, PAGE_SIZE, lanes):
            weight_sums += weights.shuffle(range(i, i + lanes))
        fn.store(scores, weights)
        fn.store(query.max_score, new_max)
        fn.store(query.weight_sums, weight_sums)
        return rescale

    def _add_values(
        self,
        queries: list[QueryState],
        page: FloatPage,
        *,
        weights: Value,
        rescales: list[Value],
        num_keys: Value,
        next_page: Value,
    ) -> None:
        """Rescales each query's output, and adds the first `num_keys` values by their weights."""
        fn = weights.fn
        for first_feature in range(0, self.v_head_dim, sum_lanes(self.isa)):
            lanes = min(sum_lanes(self.isa), self.v_head_dim - first_feature)
            floats = vector(F32, lanes)
            sums = [fn.variable(floats) for _ in queries]
            with fn.loop(num_keys) as key:
                if self.planes > 1:  # the next page's values follow its keys
                    elements_read = key * lanes + PAGE_SIZE * (self.head_dim + first_feature)
                    self._prefetch(next_page, elements_read, lanes)
                value = page.load_value(key, first_feature, lanes)
                for row, total in enumerate(sums):
                    total.add(value * fn.load(weights + F32_BYTES * (key + row * PAGE_SIZE), F32))
            for query, total, rescale in zip(queries, sums, rescales, strict=True):
                output = query.output + F32_BYTES * first_feature
                fn.store(output, fn.load(output, floats) * rescale + total.get())
