"""Reads the headers of a dense checkpoint in safetensors as if they were one GGUF header."""

import os
import re
from typing import Any

import gguf
from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import GIT_LFS_POINTER, Header, TensorInfo
from llmdeploy.checkpoint.hf_config import CONFIG_FILE, read_hf_config, read_json_object
from llmdeploy.checkpoint.tensor_names import LM_HEAD, ROPE_DIVISORS
from llmdeploy.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
_LENGTH_BYTES = 8  # A file holds the length of its JSON header, that header, and then the data.
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# The conversion to GGUF reads these files besides the weights.
_METADATA_FILES = re.compile(
    r"(config|tokenizer|tokenizer_config|chat_template)\.json"
    r"|model\.safetensors\.index\.json|merges\.txt|chat_template\.jinja"
    r"|additional_chat_templates/.*\.jinja"
)


class _TensorEntry(BaseModel):
    dtype: str
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    data_offsets: tuple[int, int]


def read_safetensors(folder: Folder) -> Header:
    """Returns a header with GGUF's keys and tensor names, which points into these files."""
    config = read_hf_config(folder)
    weights_files = _weights_files(folder)
    name_map = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.gguf_architecture.upper()], config.num_hidden_layers
    )
    tensors = {}
    for file_name in weights_files:
        if file_name not in folder.list_files():
            raise InputError(f"{folder.display_name(file_name)} does not exist")
        for hf_name, info in _read_tensor_infos(folder, file_name).items():
            if hf_name.endswith("rotary_emb.inv_freq"):
                continue  # Older checkpoints store these frequencies, which the config implies.
            gguf_name = name_map.get_name(hf_name, try_suffixes=(".weight", ".bias"))
            tensors[gguf_name or hf_name] = info
    if config.tie_word_embeddings is False and LM_HEAD not in tensors:
        raise InputError(f"{folder.location} lacks lm_head.weight, and its embeddings are not tied")
    if config.rope.rope_type == "llama3":
        # No file holds this tensor. The conversion computes it from the config.
        shape = (config.resolved_head_dim // 2,)
        tensors[ROPE_DIVISORS] = TensorInfo(shape, "F32", file=CONFIG_FILE, offset=0)
    metadata_files = [name for name in folder.list_files() if _METADATA_FILES.fullmatch(name)]
    return Header(
        name=folder.location,
        metadata=config.gguf_metadata(),
        tensors=dict(sorted(tensors.items())),
        files=(*weights_files, *metadata_files),
    )


def _weights_files(folder: Folder) -> list[str]:
    # As in transformers, a single file wins over an index, which may be left from an older save.
    names = folder.list_files()
    if _SINGLE_FILE in names or _INDEX_FILE not in names:
        return [_SINGLE_FILE]
    weight_map = read_json_object(folder, _INDEX_FILE).get("weight_map", {})
    return sorted(set(weight_map.values()))


def _read_tensor_infos(folder: Folder, file_name: str) -> dict[str, TensorInfo]:
    """Reads one file's header. The tensors keep their Hugging Face names."""

    def damaged(reason: str) -> InputError:
        display_name = folder.display_name(file_name)
        return InputError(f"{display_name} is not a usable safetensors file: {reason}")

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
        entries = {name: _TensorEntry.model_validate(entry) for name, entry in data.items()}
    except ValidationError:
        raise damaged("its header is cut short or malformed") from None

    data_start = _LENGTH_BYTES + header_length
    tensors = {}
    for name, entry in entries.items():
        if entry.dtype not in ("F32", "F16", "BF16"):
            raise damaged(f"{name} is {entry.dtype}, and only F32, F16 and BF16 are read")
        start, end = entry.data_offsets
        info = TensorInfo(entry.shape, entry.dtype, file=file_name, offset=data_start + start)
        if start < 0 or end - start != info.nbytes or info.offset + info.nbytes > file_size:
            raise damaged(f"it is truncated, or the place of {name} is wrong")
        tensors[name] = info
    return tensors
