"""What is known of a model without reading its weights: its metadata and its list of tensors."""

import math
from dataclasses import dataclass
from typing import Any

import gguf

# A key of our own, for an embedding model that was trained on shorter texts than its context.
MAX_TEXT_LENGTH = "sentence_transformers.max_seq_length"
GIT_LFS_POINTER = "it is a Git LFS pointer; run `git lfs pull` to get the model"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's shape and type, and where its bytes are."""

    shape: tuple[int, ...]  # It is in numpy's order, [experts, rows, columns], the reverse of GGML.
    type: str  # This is a GGML type's name, such as "Q4_K".
    file: str  # This is a name within the model's Folder.
    offset: int  # It counts bytes from the start of the file.

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = block_size(self.type)
        return self.shape[-1] // block_weights * block_bytes

    @property
    def num_rows(self) -> int:
        """The number of rows, of all experts together."""
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.num_rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    """The header of a model, in GGUF's terms even if its files are safetensors."""

    name: str  # Messages call the model this.
    # The keys are GGUF's. An array of strings is a list of bytes, since it need not be UTF-8.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    files: tuple[str, ...] = ()  # These are all of the model's files, also those without tensors.

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def without_leading_one(shape: tuple[int, ...]) -> tuple[int, ...]:
    """In a header, [1, n] is a vector. Three dimensions stay, as they may be a single expert."""
    return shape[1:] if len(shape) in (2, 4) and shape[0] == 1 else shape


def block_size(type_name: str) -> tuple[int, int]:
    """Returns the number of weights and the number of bytes in one block of a GGML type."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
