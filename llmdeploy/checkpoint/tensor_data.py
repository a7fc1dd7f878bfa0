"""Reads tensors in pieces, so that memory never holds a second copy of the model."""

from __future__ import annotations

import os
from contextlib import ExitStack

import gguf
import ml_dtypes
import numpy as np

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.errors import InputError


class TensorReader(ExitStack):
    """Downloads the files if it has to. Any number of threads may read at once."""

    def __init__(self, folder: Folder, header: Header) -> None:
        super().__init__()
        paths = {name: folder.fetch(name) for name in header.files}
        self._files = {name: self.enter_context(path.open("rb")) for name, path in paths.items()}

    def rows(self, info: TensorInfo, first: int, count: int) -> np.ndarray:
        """uint8 [up to count, row bytes]."""
        data = np.empty((min(count, info.rows - first), info.row_bytes), np.uint8)
        file = self._files[info.file]
        if os.preadv(file.fileno(), [data.data], info.offset + first * info.row_bytes) < data.size:
            raise InputError(f"{file.name} is truncated")
        return data


def to_floats(data: np.ndarray, type_name: str) -> np.ndarray:
    if type_name == "BF16":  # several times faster than the gguf package's way
        return data.view(ml_dtypes.bfloat16).astype(np.float32)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
