"""Loads a matrix's quantized weights from global memory straight into registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.fragments import Fragments, fragments
from pallas_kernels.mosaic.dequantize import Dequantizer, Int8Fragment
from pallas_kernels.mosaic.threads import Ref, Threads, Word
from pallas_kernels.operands import Linear

Records = list[list[list[Word]]]  # one thread's registers, as [record][section][word]


class KStep(NamedTuple):
    """One k-step of a warp's 16 rows, in registers and not yet dequantized."""

    dequantizer: Dequantizer
    index_in_record: int

    def float16_fragments(self) -> list[Word]:
        return self.dequantizer.float16_fragments(self.index_in_record)

    def raw_fragments(self) -> list[Word]:
        return self.dequantizer.raw_fragments(self.index_in_record)

    def int8_fragments(self) -> list[Int8Fragment]:
        return self.dequantizer.int8_fragments(self.index_in_record)


@dataclass(frozen=True)
class WeightLoader:
    """One weight matrix, inside a kernel. A `row_tile` argument counts its tiles of 16 rows.

    Loads are never out of bounds: past the matrix's end they repeat its last tile or its last
    columns. Callers discard those rows, and multiply those columns by zeros.
    """

    threads: Threads
    linear: Linear  # holds refs
    codebook: Ref
    expert: Any  # the matrix's index in a stack, or 0

    @property
    def layout(self) -> Fragments:
        return fragments(self.linear.matrix.format)

    def load(self, row_tile: Any, first_column: Any, num_columns: int) -> Records:
        sections = range(len(self.layout.sections))
        return [
            [self._load_section(record, section) for section in sections]
            for record in self._record_indices(row_tile, first_column, num_columns)
        ]

    def prefetch_l2(self, row_tile: Any, first_column: Any, num_columns: int, where: Any) -> None:
        matrix, layout = self.linear.matrix, self.layout
        num_records = min(num_columns // layout.record_columns, matrix.words.shape[-2])
        record = self._record_index(row_tile, first_column, num_records * layout.record_columns)
        where &= self.threads.per_thread(first_column) < matrix.columns
        num_words = num_records * layout.record_words
        self.threads.prefetch_l2(matrix.words, record * layout.record_words, num_words, where)

    def dequantizer(self, sections: Sequence[list[Word]]) -> Dequantizer:
        return Dequantizer(self.threads, self.layout, sections, self.codebook)

    def consume_and_reload(
        self, records: Records, row_tile: Any, next_column: Any
    ) -> Iterator[KStep]:
        """Yields each k-step in `records`, and refills that list with those from `next_column` on.

        The load that replaces a k-step is issued just before that k-step is used. This software
        pipeline keeps one loop iteration of weights in flight.
        """
        num_columns = len(records) * self.layout.record_columns
        next_records = self._record_indices(row_tile, next_column, num_columns)
        for sections, next_record in zip(records, next_records, strict=True):
            dequantizer = self.dequantizer(sections)
            sections[0] = self._load_section(next_record, 0)
            for k_step in range(self.layout.k_steps_per_record):
                sections[k_step + 1] = self._load_section(next_record, k_step + 1)
                yield KStep(dequantizer, k_step)

    def _record_indices(self, row_tile: Any, first_column: Any, num_columns: int) -> list[Word]:
        """The records of these columns. `first_column` is a multiple of `num_columns`."""
        record_columns = self.layout.record_columns
        num_records = num_columns // record_columns
        if self.linear.matrix.words.shape[-2] % num_records == 0:  # the end never cuts such a run
            first_record = self._record_index(row_tile, first_column, num_columns)
            return [first_record + i for i in range(num_records)]
        return [
            self._record_index(row_tile, first_column + column, record_columns)
            for column in range(0, num_columns, record_columns)
        ]

    def _record_index(self, row_tile: Any, first_column: Any, num_columns: int) -> Word:
        """The first record of these columns, counted through the whole array."""
        num_tiles, records_per_tile, _ = self.linear.matrix.words.shape[-3:]
        record_columns = self.layout.record_columns
        record = first_column >> (record_columns.bit_length() - 1)
        tile = self.expert * num_tiles + jnp.minimum(row_tile, num_tiles - 1)
        last_start = records_per_tile - num_columns // record_columns
        return self.threads.per_thread(tile * records_per_tile + jnp.minimum(record, last_start))

    def _load_section(self, record: Word, section: int) -> list[Word]:
        threads, layout = self.threads, self.layout
        words = []
        for vector in layout.sections[section]:
            reader = threads.lane() if vector.per_lane else threads.quad()
            index = record * layout.record_words + reader * vector.size
            words += threads.load(
                self.linear.matrix.words, index, vector.size, offset=vector.offset, constant=True
            )
        return words
