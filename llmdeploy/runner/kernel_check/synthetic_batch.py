"""A made-up batch of sequences, and the tables that describe it to attention or a recurrence."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmdeploy.runner.kernel_check.op_call import OpCall
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import DECODE_TOKENS
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, SequenceTable

CHECK_STEPS = 2  # the second reads the KV cache or the state that the first has written
_TIMED_CONTEXT = 2048  # the tokens that each sequence holds while attention is timed
# The first is long enough to be split over thread blocks. Then come an empty sequence, one at the
# end of a page, and two in between.
_CHECKED_CONTEXT_LENS = (1100, 0, PAGE_SIZE - 1, 130, 5)
_CHECKED_PREFILL_TOKENS = 150  # more than any tile, and few enough for the reference


@dataclass(frozen=True)
class SyntheticBatch:
    query_lens: tuple[int, ...]  # each sequence's new tokens in every step
    context_lens: tuple[int, ...]  # the tokens that each sequence holds before the first step
    num_steps: int

    @classmethod
    def for_check(cls, call: OpCall) -> SyntheticBatch:
        """The first sequence prefills if there is room, the others decode, and one row pads."""
        max_sequences, max_context = _table_limits(call)
        num_live = max(1, call.num_tokens - 1)
        num_decodes = min(max_sequences, num_live, len(_CHECKED_CONTEXT_LENS)) - 1
        if call.num_tokens <= max_sequences:
            first_len = 1
        else:
            room = num_live - num_decodes
            first_len = min(room, _CHECKED_PREFILL_TOKENS, max_context // CHECK_STEPS)
        query_lens = (first_len, *[1] * num_decodes)
        if "sequences" in call.arguments:
            # Each kernel family lays out a recurrent state in its own way, so all start empty.
            context_lens = (0,) * len(query_lens)
        else:
            context_lens = tuple(
                min(context_len, max_context - CHECK_STEPS * query_len)
                for query_len, context_len in zip(query_lens, _CHECKED_CONTEXT_LENS, strict=False)
            )
        return cls(query_lens, context_lens, num_steps=CHECK_STEPS)

    @classmethod
    def for_timing(cls, call: OpCall) -> SyntheticBatch:
        """A small step decodes for every sequence, and a large one prefills one chunk."""
        max_sequences, max_context = _table_limits(call)
        if call.num_tokens <= DECODE_TOKENS and max_sequences > 1:
            query_lens = (1,) * min(max_sequences, call.num_tokens)
        else:
            query_lens = (min(call.num_tokens, max_context),)
        context_len = max(0, min(_TIMED_CONTEXT, max_context) - query_lens[0])
        return cls(query_lens, (context_len,) * len(query_lens), num_steps=1)

    @property
    def num_sequences(self) -> int:
        return len(self.query_lens)

    @property
    def num_tokens(self) -> int:
        return sum(self.query_lens)

    @property
    def page_counts(self) -> list[int]:
        """The pages that each sequence fills by the end of the last step."""
        return [ceil_div(length, PAGE_SIZE) for length in self._start_positions(self.num_steps)]

    def attention_metadata(
        self, spec: AttentionMetadata, heads: Heads, step: int, num_rows: int
    ) -> AttentionMetadata:
        """Fills the arrays of `spec`. `num_rows` counts the tokens with their padding."""
        page_tables = self._shuffled_page_tables(spec.page_table.shape)
        starts = self._start_positions(step)
        tiles = []
        slots: list[int] = []
        selections = []
        for sequence, (start, query_len) in enumerate(zip(starts, self.query_lens, strict=True)):
            for offset in range(0, query_len, spec.tile_tokens):
                tile_len = min(spec.tile_tokens, query_len - offset)
                tiles.append((len(slots) + offset, tile_len, start + offset, sequence))
            positions = np.arange(start, start + query_len)
            pages = page_tables[sequence, positions // PAGE_SIZE]
            slots.extend(pages * PAGE_SIZE + positions % PAGE_SIZE)
            if spec.selection is not None:
                top_k = spec.selection.shape[1]
                selections += [
                    _random_selection(page_tables[sequence], p, top_k) for p in positions.tolist()
                ]

        is_padded = num_rows == spec.slot_mapping.shape[0]  # the reference runs without padding
        cos, sin = _random_rope(heads, num_rows, seed=step)
        arrays: dict[str, Any] = {
            "live": np.array([len(slots), len(tiles)], np.int32),
            "tiles": _padded(tiles, spec.tiles.shape[0] if is_padded else len(tiles)),
            "page_table": page_tables,
            "slot_mapping": _padded(slots, num_rows),
            "cos": cos,
            "sin": sin,
        }
        if spec.horizons is not None:  # the first sequence's tokens are an image's
            arrays["horizons"] = _padded([starts[0] + self.query_lens[0] - 1], len(page_tables))
        if selections:
            arrays["selection"] = _padded(selections, num_rows)
        if spec.starts is not None:
            arrays["starts"] = _padded(starts, len(page_tables))
        return replace(spec, **arrays)

    def sequence_table(self, spec: SequenceTable, step: int, num_rows: int) -> SequenceTable:
        """Fills the arrays of `spec`. `num_rows` counts the tokens with their padding."""
        max_sequences = spec.table.shape[0]
        query_lens = np.array(self.query_lens)
        sequences = np.arange(self.num_sequences)
        first_tokens = query_lens.cumsum() - query_lens
        state_slots = sequences[::-1]  # reversed, so that a slot is not its sequence's index
        columns = [first_tokens, query_lens, self._start_positions(step), state_slots]
        table = _padded(np.stack(columns, axis=1), max_sequences)
        table[self.num_sequences :, 0] = self.num_tokens  # unused rows start after the last token
        arrays: dict[str, Any] = {
            "live": np.array([self.num_tokens, self.num_sequences], np.int32),
            "table": table,
            "token_sequences": _padded(sequences.repeat(query_lens)[:num_rows], num_rows),
        }
        if spec.num_rejected is not None:
            arrays["num_rejected"] = np.zeros(max_sequences, np.int32)
        if spec.num_kept is not None:  # the last token of a longer chunk is a draft token
            arrays["num_kept"] = _padded(np.maximum(query_lens - 1, 1), max_sequences)
        return replace(spec, **arrays)

    def _start_positions(self, step: int) -> list[int]:
        lengths = zip(self.context_lens, self.query_lens, strict=True)
        return [context_len + step * query_len for context_len, query_len in lengths]

    def _shuffled_page_tables(self, shape: tuple[int, ...]) -> np.ndarray:
        shuffled = np.random.default_rng(0).permutation(sum(self.page_counts))
        page_tables = np.zeros(shape, np.int32)
        for sequence, pages in enumerate(np.split(shuffled, np.cumsum(self.page_counts)[:-1])):
            page_tables[sequence, : len(pages)] = pages
        return page_tables


def _table_limits(call: OpCall) -> tuple[int, int]:
    """Returns the most sequences that the call's tables hold, and the most tokens of one."""
    if metadata := call.arguments.get("metadata"):
        max_sequences, max_pages = metadata.page_table.shape
        return max_sequences, max_pages * PAGE_SIZE
    return call.arguments["sequences"].table.shape[0], _TIMED_CONTEXT + call.num_tokens


def _random_rope(heads: Heads, num_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns RoPE's cos and sin, with one random angle for each pair of dimensions."""
    dimensions = np.arange(heads.head_dim)
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, (num_rows, heads.head_dim))
    angles = angles[:, np.minimum(dimensions, heads.rope_partners)]
    signs = np.sign(dimensions - heads.rope_partners)  # 0 for a dimension that is not rotated
    cos = np.where(signs, np.cos(angles), 1)
    sin = np.sin(angles) * signs
    return cos.astype(np.float32), sin.astype(np.float32)


def _random_selection(page_table: np.ndarray, position: int, top_k: int) -> np.ndarray:
    """A token's row of `AttentionMetadata.selection`."""
    chosen = np.sort(np.random.default_rng(position).permutation(position + 1)[:top_k])
    chosen = np.pad(chosen, (0, top_k - len(chosen)), mode="edge")
    return page_table[chosen // PAGE_SIZE] * PAGE_SIZE + chosen % PAGE_SIZE


def _padded(values: Any, length: int) -> np.ndarray:
    """Returns the values as int32, with zeros after them up to `length` rows."""
    array = np.asarray(values, np.int32)
    padded = np.zeros((length, *array.shape[1:]), np.int32)
    padded[: len(array)] = array
    return padded
