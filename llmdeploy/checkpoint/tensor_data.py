"""Reads tensors a few rows at a time, so that memory never holds a second copy of the model."""

import os
from contextlib import ExitStack

import gguf
import ml_dtypes
import numpy as np

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.errors import InputError


class TensorReader(ExitStack):
    """Keeps a model's files open for a `with` block, and first downloads them if it has to.

    Any number of threads may read at once.
    """

    def __init__(self, folder: Folder, header: Header) -> None:
        super().__init__()
        paths = {name: folder.fetch(name) for name in header.files}
        self._files = {name: self.enter_context(path.open("rb")) for name, path in paths.items()}

    def read_rows(self, info: TensorInfo, first: int, count: int) -> np.ndarray:
        """Returns `count` rows from row `first`, or fewer at the end: uint8 [rows, row_bytes]."""
        data = np.empty((min(count, info.num_rows - first), info.row_bytes), np.uint8)
        file = self._files[info.file]
        offset = info.offset + first * info.row_bytes
        if os.preadv(file.fileno(), [data.data], offset) < data.size:
            raise InputError(f"{file.name} is truncated")
        return data


def dequantize_to_float32(data: np.ndarray, type_name: str) -> np.ndarray:
    """Dequantizes uint8 [rows, row_bytes] of any GGML type to float32 [rows, columns]."""
    if type_name == "BF16":  # This is several times faster than the gguf package.
        return data.view(ml_dtypes.bfloat16).astype(np.float32)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
