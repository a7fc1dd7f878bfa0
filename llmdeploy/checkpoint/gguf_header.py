"""Reads GGUF headers, trusting no count or length in them."""

from __future__ import annotations

import struct
from typing import IO, Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from llmdeploy.checkpoint.file_names import SHARD
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import Header, TensorInfo, block_size
from llmdeploy.errors import InputError

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of settings, and of tensors
MAX_STRINGS = 1 << 21  # in all arrays together
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q").unpack_from


class _Damaged(Exception):
    pass


class _Cursor:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._data, self.at, self._strings = file, b"", 0, 0
        self.size = file.seek(0, 2)
        file.seek(0)

    def _have(self, end: int) -> None:
        if end > self.size:
            raise _Damaged("it is truncated, or a length in its header is wrong")
        if end > MAX_HEADER_BYTES:
            raise _Damaged(f"its header claims more than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if end > len(self._data):
            self._data += self._file.read(max(end - len(self._data), len(self._data) // 2, 1 << 20))

    def take(self, count: int) -> bytes:
        self._have(self.at + count)
        self.at += count
        return self._data[self.at - count : self.at]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := self.scalar(code)) > limit:
            raise _Damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def text(self) -> str:
        return self.take(self.scalar("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.scalar(_code(kind))
        if (kind := self.scalar("I")) == GGUFValueType.STRING:
            return self._string_array()
        dtype = np.dtype(f"<{_code(kind)}")
        return np.frombuffer(self.take(self.scalar("Q") * dtype.itemsize), dtype)

    def _string_array(self) -> list[bytes]:
        count = self.count("strings", MAX_STRINGS - self._strings)
        self._strings += count
        items, data, at = [], self._data, self.at
        for _ in range(count):  # `take` unrolled: this loop is most of the time that `plan` takes
            if at + 8 > len(data) or (end := at + 8 + _LENGTH(data, at)[0]) > len(data):
                self.at = at
                self.take(self.scalar("Q"))
                data, end = self._data, self.at
            items.append(data[at + 8 : end])
            at = end
        self.at = at
        return items


def _code(kind: int) -> str:
    if kind not in _SCALARS:
        raise _Damaged(f"its header holds a value of the unknown type {kind}")
    return _SCALARS[kind]


def read_gguf(folder: Folder, name: str) -> Header:
    """The header of a file or, whichever shard is named, of all shards together."""
    names = [name]
    if shard := SHARD.search(name):
        stem, rest = name[: shard.start(1)], name[shard.end(1) :]
        names = [f"{stem}{i + 1:05}{rest}" for i in range(max(int(shard[2]), 1))]
    first, *others = (_read_one(folder, each) for each in names)
    if (shards := first.metadata.get("split.count") or 1) != len(names):
        raise InputError(
            f"{first.name} is one of {shards} shards, which must keep their names "
            "(NAME-00001-of-0000N.gguf)"
        )
    tensors = dict(first.tensors)
    for other in others:
        if repeated := sorted(tensors.keys() & other.tensors.keys()):
            raise InputError(f"{other.name} holds {repeated[0]}, and so does an earlier shard")
        tensors |= other.tensors
    return Header(first.name, first.metadata, tensors, files=tuple(names))


def _read_one(folder: Folder, name: str) -> Header:
    with folder.open(name) as file:
        try:
            return Header(folder.describe(name), *_parse(_Cursor(file), name))
        except _Damaged as reason:
            raise InputError(
                f"{folder.describe(name)} is not a usable GGUF file: {reason}"
            ) from None


def _parse(cursor: _Cursor, file: str) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    magic = cursor.take(4)
    if magic == b"vers":
        raise _Damaged("it is a Git LFS pointer; run `git lfs pull` to get the model")
    if magic != b"GGUF":
        raise _Damaged("it does not start with 'GGUF'")
    if (version := cursor.scalar("I")) not in (2, 3):
        raise _Damaged(f"its version is {version}; only little-endian versions 2 and 3 are read")
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    metadata = {cursor.text(): cursor.value() for _ in range(cursor.count("settings", MAX_ENTRIES))}
    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        raise _Damaged("general.alignment is not a power of two")
    if type(metadata.get("split.count", 1)) is not int:
        raise _Damaged("split.count is not a whole number")
    start, tensors = -(-cursor.at // alignment) * alignment, {}
    for name, shape, kind, offset in entries:
        if name in tensors:
            raise _Damaged(f"it holds {name} twice")
        tensors[name] = info = TensorInfo(shape, kind, file, start + offset)
        if (end := info.offset + info.nbytes) > cursor.size:
            raise _Damaged(f"it is truncated: {name} ends at byte {end:,} of {cursor.size:,}")
    return metadata, tensors


def _tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], str, int]:
    name = cursor.text()
    shape = tuple(cursor.scalar("Q") for _ in range(cursor.count("dimensions", 4, "I")))[::-1]
    number = cursor.scalar("I")
    try:
        kind = GGMLQuantizationType(number).name
    except ValueError:
        raise _Damaged(f"{name:.80} has the unknown type {number}") from None
    if not shape or not all(shape) or shape[-1] % block_size(kind)[0]:
        raise _Damaged(f"{name:.80} has the shape {shape}, which {kind} cannot hold")
    while len(shape) > 1 and shape[0] == 1 and len(shape) != 3:  # [1, n] is a vector
        shape = shape[1:]
    return name, shape, kind, cursor.scalar("Q")
