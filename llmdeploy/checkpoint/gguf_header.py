"""Reads GGUF headers, trusting no count or length in them.

A GGUF file holds, in this order: the magic and a version, the numbers of tensors and of metadata
entries, the metadata, an entry for each tensor, padding, and the tensors' data.
"""

import os
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from llmdeploy.checkpoint.file_names import SHARD_SUFFIX
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import (
    GIT_LFS_POINTER,
    Header,
    TensorInfo,
    block_size,
    without_leading_one,
)
from llmdeploy.errors import InputError
from pallas_kernels.arithmetic import round_up

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # This limits the metadata's entries, and also the tensors.
MAX_STRINGS = 1 << 21  # This limits the strings of all arrays together.
_MAX_DIMENSIONS = 4
_MIN_READ_BYTES = 1 << 20

# These are format characters of the `struct` module, which numpy understands too.
_UINT32 = "I"
_UINT64 = "Q"
_SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: _UINT32,
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: _UINT64,
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}
_STRING_LENGTH = struct.Struct("<Q")  # Every string starts with its length.


class _DamagedFileError(Exception):
    """Its text says what is wrong, and the catcher adds the file's name."""


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    offset: int  # It counts from the start of the tensors' data, not of the file.


def read_gguf(folder: Folder, name: str) -> Header:
    """Returns the header of a file. Any shard's name gives the header of all shards together."""
    shard_names = _shard_names(name)
    first, *others = (_read_shard(folder, shard_name) for shard_name in shard_names)
    num_shards = first.metadata.get("split.count") or 1
    if num_shards != len(shard_names):
        raise InputError(
            f"{first.name} is one of {num_shards} shards, which must keep their names "
            "(NAME-00001-of-0000N.gguf)"
        )
    tensors = dict(first.tensors)
    for shard in others:
        if repeated := sorted(tensors.keys() & shard.tensors.keys()):
            raise InputError(f"{shard.name} holds {repeated[0]}, and so does an earlier shard")
        tensors |= shard.tensors
    return Header(first.name, first.metadata, tensors, files=tuple(shard_names))


def _shard_names(name: str) -> list[str]:
    match = SHARD_SUFFIX.search(name)
    if not match:
        return [name]
    prefix = name[: match.start("number")]
    suffix = name[match.end("number") :]
    num_shards = max(int(match["count"]), 1)
    return [f"{prefix}{number:05}{suffix}" for number in range(1, num_shards + 1)]


def _read_shard(folder: Folder, name: str) -> Header:
    display_name = folder.display_name(name)
    with folder.open(name) as file:
        try:
            metadata, tensors = _parse_header(_HeaderReader(file), name)
        except _DamagedFileError as reason:
            raise InputError(f"{display_name} is not a usable GGUF file: {reason}") from None
    return Header(display_name, metadata, tensors)


def _parse_header(
    reader: _HeaderReader, file_name: str
) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    magic = reader.read_bytes(4)
    if magic == b"vers":  # A pointer starts with "version https://git-lfs".
        raise _DamagedFileError(GIT_LFS_POINTER)
    if magic != b"GGUF":
        raise _DamagedFileError("it does not start with 'GGUF'")
    version = reader.read_scalar(_UINT32)
    if version not in (2, 3):
        raise _DamagedFileError(
            f"its version is {version}; only little-endian versions 2 and 3 are read"
        )
    num_tensors = reader.read_count("tensors", limit=MAX_ENTRIES)
    metadata = {}
    for _ in range(reader.read_count("settings", limit=MAX_ENTRIES)):
        key = reader.read_string()
        metadata[key] = reader.read_value()
    entries = [_read_tensor_entry(reader) for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        raise _DamagedFileError("general.alignment is not a power of two")
    if type(metadata.get("split.count", 1)) is not int:
        raise _DamagedFileError("split.count is not a whole number")
    data_start = round_up(reader.position, alignment)
    tensors = {}
    for entry in entries:
        if entry.name in tensors:
            raise _DamagedFileError(f"it holds {entry.name} twice")
        info = TensorInfo(entry.shape, entry.type, file=file_name, offset=data_start + entry.offset)
        end = info.offset + info.nbytes
        if end > reader.file_size:
            raise _DamagedFileError(
                f"it is truncated: {entry.name} ends at byte {end:,} of {reader.file_size:,}"
            )
        tensors[entry.name] = info
    return metadata, tensors


def _read_tensor_entry(reader: _HeaderReader) -> _TensorEntry:
    name = reader.read_string()
    num_dimensions = reader.read_count("dimensions", limit=_MAX_DIMENSIONS, scalar_format=_UINT32)
    ggml_shape = [reader.read_scalar(_UINT64) for _ in range(num_dimensions)]
    shape = tuple(reversed(ggml_shape))
    type_number = reader.read_scalar(_UINT32)
    try:
        type_name = GGMLQuantizationType(type_number).name
    except ValueError:
        raise _DamagedFileError(f"{name:.80} has the unknown type {type_number}") from None
    block_weights, _ = block_size(type_name)
    if not shape or 0 in shape or shape[-1] % block_weights:
        raise _DamagedFileError(f"{name:.80} has the shape {shape}, which {type_name} cannot hold")
    offset = reader.read_scalar(_UINT64)
    return _TensorEntry(name, without_leading_one(shape), type_name, offset)


class _HeaderReader:
    """Reads values one after another. It buffers generously, since the file may be on the hub."""

    def __init__(self, file: IO[bytes]) -> None:
        self.position = 0
        self.file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._file = file
        self._buffer = b""  # It holds the file from its start.
        self._num_strings = 0

    def read_bytes(self, count: int) -> bytes:
        start = self.position
        self._buffer_up_to(start + count)
        self.position = start + count
        return self._buffer[start : self.position]

    def read_scalar(self, scalar_format: str) -> Any:
        data = self.read_bytes(struct.calcsize(scalar_format))
        return struct.unpack(f"<{scalar_format}", data)[0]

    def read_count(self, noun: str, limit: int, scalar_format: str = _UINT64) -> int:
        count = self.read_scalar(scalar_format)
        if count > limit:
            raise _DamagedFileError(f"it claims {count} {noun}, and the limit is {limit}")
        return count

    def read_string(self) -> str:
        return self.read_bytes(self.read_scalar(_UINT64)).decode(errors="replace")

    def read_value(self) -> Any:
        """Reads a value of the metadata, which starts with its type."""
        value_type = self.read_scalar(_UINT32)
        if value_type == GGUFValueType.STRING:
            return self.read_string()
        if value_type != GGUFValueType.ARRAY:
            return self.read_scalar(_scalar_format(value_type))
        element_type = self.read_scalar(_UINT32)
        if element_type == GGUFValueType.STRING:
            return self._read_string_array()
        dtype = np.dtype(f"<{_scalar_format(element_type)}")
        return np.frombuffer(self.read_bytes(self.read_scalar(_UINT64) * dtype.itemsize), dtype)

    def _read_string_array(self) -> list[bytes]:
        count = self.read_count("strings", limit=MAX_STRINGS - self._num_strings)
        self._num_strings += count
        # Reading the vocabulary is most of the time that `plan` takes. So this loop works on local
        # variables, and calls `read_bytes` only when the buffer runs out.
        strings = []
        buffer = self._buffer
        position = self.position
        unpack_length = _STRING_LENGTH.unpack_from
        length_bytes = _STRING_LENGTH.size
        for _ in range(count):
            start = end = position + length_bytes
            if start <= len(buffer):
                end += unpack_length(buffer, position)[0]
            if end > len(buffer):
                self.position = position
                self.read_bytes(self.read_scalar(_UINT64))
                buffer = self._buffer
                end = self.position
            strings.append(buffer[start:end])
            position = end
        self.position = position
        return strings

    def _buffer_up_to(self, end: int) -> None:
        if end > self.file_size:
            raise _DamagedFileError("it is truncated, or a length in its header is wrong")
        if end > MAX_HEADER_BYTES:
            raise _DamagedFileError(
                f"its header claims more than the limit of {MAX_HEADER_BYTES >> 20} MiB"
            )
        missing_bytes = end - len(self._buffer)
        if missing_bytes > 0:
            count = max(missing_bytes, len(self._buffer) // 2, _MIN_READ_BYTES)
            self._buffer += self._file.read(count)


def _scalar_format(value_type: int) -> str:
    if value_type not in _SCALAR_FORMATS:
        raise _DamagedFileError(f"its header holds a value of the unknown type {value_type}")
    return _SCALAR_FORMATS[value_type]
