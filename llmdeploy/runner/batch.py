"""One step's input. It is packed into a single int32 array, to reach the device in one transfer.

Imports no JAX.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from llmdeploy.plans.capacity import StepShape


@dataclass(slots=True, kw_only=True)
class SequenceChunk:
    """The tokens of one sequence that a step runs: a piece of its prompt, or its next token."""

    # The id -1 - i stands for the token that the previous step sampled in row i. The host need not
    # have seen it yet.
    tokens: Sequence[int]
    start_position: int
    slot: int  # indexes the state that is kept for each sequence
    pages: Sequence[int] | np.ndarray  # its page table
    logit_rows: int = 1  # how many of its last tokens need logits
    num_draft_tokens: int = 0  # how many of its last tokens may yet be rejected
    # What became of the draft tokens in this sequence's previous chunk. In an MTP step,
    # `num_rejected = -1` continues from the MTP layer's own last draft token.
    num_accepted: int = 0
    num_rejected: int = 0
    # Added to a position in the KV cache to get the position for RoPE. With M-RoPE, an image
    # advances RoPE by less than its number of tokens.
    rope_offset: int = 0
    # A chunk is all text, or all part of one image.
    image_embeddings: np.ndarray | None = None
    image_columns: int = 0  # the image's width in tokens
    image_offset: int = 0  # how many of the image's tokens came in earlier chunks
    second_text_start: int = 0  # in a reranker's pair, where BERT's token type 1 begins

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def draft_tokens(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - self.num_draft_tokens :]


# The attributes of a chunk that are packed, in order.
CHUNK_FIELDS = (
    "num_tokens",
    "start_position",
    "slot",
    "logit_rows",
    "num_draft_tokens",
    "num_accepted",
    "num_rejected",
    "rope_offset",
    "image_columns",
    "image_offset",
    "second_text_start",
)
_read_chunk_fields = attrgetter(*CHUNK_FIELDS)


class BatchViews(NamedTuple):
    """The parts of a packed batch, as NumPy views or as JAX arrays."""

    tokens: Any  # [tokens]
    logit_indices: Any  # [logit rows]: the token that each row of logits is for
    chunk_fields: Any  # [sequences, CHUNK_FIELDS]
    page_tables: Any  # [sequences, pages]
    image_embeddings: Any  # [tokens, image_embed_dim]: the bits of float32 values


def packed_size(shape: StepShape, pages_per_sequence: int) -> int:
    for_sequences = shape.sequences * (len(CHUNK_FIELDS) + pages_per_sequence)
    return shape.tokens + shape.logit_rows + for_sequences + shape.tokens * shape.image_embed_dim


def unpack(packed: Any, shape: StepShape) -> BatchViews:
    sequences_start = shape.tokens + shape.logit_rows
    images_start = len(packed) - shape.tokens * shape.image_embed_dim
    sequences = packed[sequences_start:images_start].reshape(shape.sequences, -1)
    return BatchViews(
        tokens=packed[: shape.tokens],
        logit_indices=packed[shape.tokens : sequences_start],
        chunk_fields=sequences[:, : len(CHUNK_FIELDS)],
        page_tables=sequences[:, len(CHUNK_FIELDS) :],
        image_embeddings=packed[images_start:].reshape(shape.tokens, shape.image_embed_dim),
    )


def pack(chunks: Sequence[SequenceChunk], shape: StepShape, pages_per_sequence: int) -> np.ndarray:
    packed = np.zeros(packed_size(shape, pages_per_sequence), np.int32)
    views = unpack(packed, shape)
    # Lists are converted in one go, since NumPy's cost for each call would add up with many chunks.
    tokens: list[int] = []
    logit_indices: list[int] = []
    fields: list[int] = []
    page_tables = views.page_tables
    for i, chunk in enumerate(chunks):
        start = len(tokens)
        end = start + len(chunk.tokens)
        if chunk.image_embeddings is None:
            tokens.extend(chunk.tokens)
        else:
            tokens += [0] * (end - start)
            views.image_embeddings[start:end] = chunk.image_embeddings.view(np.int32)
        logit_indices += range(end - chunk.logit_rows, end)
        fields += _read_chunk_fields(chunk)
        page_tables[i, : len(chunk.pages)] = chunk.pages
    views.tokens[: len(tokens)] = tokens
    views.logit_indices[: len(logit_indices)] = logit_indices
    views.chunk_fields[: len(chunks)] = np.array(fields, np.int32).reshape(-1, len(CHUNK_FIELDS))
    return packed
