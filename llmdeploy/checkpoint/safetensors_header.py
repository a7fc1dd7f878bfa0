"""Reads the headers of safetensors files. The tensors keep their Hugging Face names."""

import os
import re
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import GIT_LFS_POINTER, TensorInfo
from llmdeploy.checkpoint.hf_config import read_json_object
from llmdeploy.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_LENGTH_BYTES = 8  # A file holds the length of its JSON header, that header, and then the data.
_MXFP4_PARTS = ("_proj_blocks", "_proj_scales")  # They hold bytes.


class _TensorEntry(BaseModel):
    dtype: str
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    data_offsets: tuple[int, int]


def weights_files(folder: Folder) -> list[str]:
    # As in transformers, a single file wins over an index, which may be left from an older save.
    names = folder.list_files()
    if SINGLE_FILE in names or _INDEX_FILE not in names:
        return [SINGLE_FILE]
    weight_map = read_json_object(folder, _INDEX_FILE).get("weight_map", {})
    return sorted(set(weight_map.values()))


def read_tensor_infos(
    folder: Folder, file_name: str, *, ignored: re.Pattern[str] | None = None
) -> dict[str, TensorInfo]:
    """Reads one file's header. Tensors whose names hold a match of `ignored` are left out."""
    display_name = folder.display_name(file_name)

    def damaged(reason: str) -> InputError:
        return InputError(f"{display_name} is not a usable safetensors file: {reason}")

    if file_name not in folder.list_files():
        raise InputError(f"{display_name} does not exist")
    with folder.open(file_name) as file:
        first_bytes = file.read(_LENGTH_BYTES)
        if first_bytes == b"version ":
            raise damaged(GIT_LFS_POINTER)
        header_length = int.from_bytes(first_bytes, "little")
        if header_length > MAX_HEADER_BYTES:
            raise damaged("the length of its header is wrong")
        header_json = file.read(header_length)
        file_size = file.seek(0, os.SEEK_END)
    try:
        data = TypeAdapter(dict[str, Any]).validate_json(header_json)
        data.pop("__metadata__", None)
        entries = {
            name: _TensorEntry.model_validate(entry)
            for name, entry in data.items()
            if not (ignored and ignored.search(name))
        }
    except ValidationError:
        raise damaged("its header is cut short or malformed") from None

    data_start = _LENGTH_BYTES + header_length
    tensors = {}
    for name, entry in entries.items():
        type_name = entry.dtype
        if type_name == "U8" and name.endswith(_MXFP4_PARTS):
            type_name = "I8"  # GGML has no unsigned type.
        elif type_name not in ("F32", "F16", "BF16"):
            raise damaged(f"{name} is {type_name}, and only F32, F16 and BF16 are read")
        start, end = entry.data_offsets
        info = TensorInfo(entry.shape, type_name, file=file_name, offset=data_start + start)
        if start < 0 or end - start != info.nbytes or info.offset + info.nbytes > file_size:
            raise damaged(f"it is truncated, or the place of {name} is wrong")
        tensors[name] = info
    return tensors
