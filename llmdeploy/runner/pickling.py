"""Pickles values for another process of llmdeploy, which has its own copy of some objects.

Quantization formats, instruction sets and devices are equal only to themselves. They are pickled
by name, and the reader puts its own objects in their place.
"""

import io
import pickle
from collections.abc import Sequence
from typing import IO, Any

from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import Fragments, fragments
from pallas_kernels.lanes import Lanes, lanes


def dumps(value: Any, devices: Sequence[Any] = ()) -> bytes:
    """`devices` lists every JAX device that the value refers to."""
    file = io.BytesIO()
    _Pickler(file, devices).dump(value)
    return file.getvalue()


def loads(data: bytes, devices: Sequence[Any] = ()) -> Any:
    """`devices` replace those that `dumps` was given, in the same order."""
    return _Unpickler(io.BytesIO(data), devices).load()


def _named_objects(devices: Sequence[Any]) -> dict[str, Any]:
    named_devices = {f"device {index}": device for index, device in enumerate(devices)}
    return named_devices | FORMATS | INSTRUCTION_SETS


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], devices: Sequence[Any]) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in _named_objects(devices).items()}

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        """A layout caches large tables, so the reader looks up its own from the format."""
        if isinstance(value, Fragments):
            return fragments, (value.format,)
        if isinstance(value, Lanes):
            return lanes, (value.format,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], devices: Sequence[Any]) -> None:
        super().__init__(file)
        self._objects = _named_objects(devices)

    def persistent_load(self, name: str) -> Any:
        return self._objects[name]
