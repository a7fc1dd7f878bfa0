"""What is known of a model without reading its weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import gguf


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in numpy's order: [experts, rows, columns]
    type: str
    file: str
    offset: int

    @property
    def row_bytes(self) -> int:
        block, nbytes = block_size(self.type)
        return self.shape[-1] // block * nbytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    name: str  # for messages
    metadata: dict[str, Any]  # GGUF's keys. Arrays of strings hold bytes, which need not be UTF-8
    tensors: dict[str, TensorInfo]
    files: tuple[str, ...] = ()  # all that the model is made from, also those without tensors

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def block_size(type_name: str) -> tuple[int, int]:
    """Weights and bytes in a block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
