"""Sorts a step's (token, expert) pairs by expert, so that each expert's weights are read once.

A *pair* is an index into the flattened routes [tokens, top_k]. The calling thread does the sort.
"""

from dataclasses import dataclass

from llmdeploy.ops.cpu.codegen import I32, I32_BYTES, I64, I64_BYTES, Value

_GROUP_FIELDS = 3


@dataclass(frozen=True)
class ExpertGroups:
    """An int32 scratch array: a group for each expert in use, then the pairs sorted by expert.

    A group is its expert, and the start and the end of that expert's range of the sorted pairs.
    """

    start: Value
    num_experts: int

    @staticmethod
    def nbytes(num_experts: int, num_pairs: int) -> int:
        return I32_BYTES * (_GROUP_FIELDS * num_experts + num_pairs)

    def load_group(self, task: Value, tasks_per_group: int) -> tuple[Value, ...]:
        """The expert, start and end of the group that a task belongs to."""
        fn = task.fn
        return tuple(
            fn.load_int32(self.start, task // tasks_per_group * _GROUP_FIELDS + i)
            for i in range(_GROUP_FIELDS)
        )

    def load_pair(self, sorted_index: Value) -> Value:
        return self.start.fn.load_int32(self.start, self._first_pair + sorted_index)

    def sort(self, routes: Value, num_pairs: Value) -> Value:
        """Fills the array by a counting sort, and returns the number of groups."""
        fn = routes.fn
        # Each expert has a counter, which later becomes the cursor into its range. One more is for
        # the pairs whose expert is on another device, which join no group.
        counter_bytes = I64_BYTES * (self.num_experts + 1)
        counters = fn.stack(counter_bytes)
        fn.call("memset", counters, 0, counter_bytes)

        def post_increment(pair: Value) -> Value:
            counter = counters + I64_BYTES * fn.load_int32(routes, pair)
            before = fn.load(counter)
            fn.store(counter, before + 1)
            return before

        with fn.loop(num_pairs) as pair:
            post_increment(pair)
        num_groups = fn.variable(I64)
        range_start = fn.variable(I64)
        with fn.loop(self.num_experts) as expert:
            count = fn.load(counters + I64_BYTES * expert)
            fn.store(counters + I64_BYTES * expert, range_start.get())
            with fn.when(count > 0):
                for i, value in enumerate((expert, range_start.get(), range_start.get() + count)):
                    group = self.start + _GROUP_FIELDS * I32_BYTES * num_groups.get()
                    fn.store(group + I32_BYTES * i, value.to(I32))
                num_groups.add(1)
                range_start.add(count)
        fn.store(counters + I64_BYTES * self.num_experts, range_start.get())
        with fn.loop(num_pairs) as pair:
            index = self._first_pair + post_increment(pair)
            fn.store(self.start + I32_BYTES * index, pair.to(I32))
        return num_groups.get()

    @property
    def _first_pair(self) -> int:
        return _GROUP_FIELDS * self.num_experts
