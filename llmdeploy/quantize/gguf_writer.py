"""Writes a model as a GGUF file with new tensor types, a few rows at a time on many threads."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType

from llmdeploy.checkpoint.conversion.checkpoint import read_checkpoint
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.lazy_tensor import LazyTensor, stored
from llmdeploy.checkpoint.source import Source
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from llmdeploy.checkpoint.tensor_names import EMBEDDING
from llmdeploy.errors import InputError
from llmdeploy.progress import progress_stage
from llmdeploy.quantize.hub_vocabulary import add_vocabulary
from llmdeploy.quantize.quantizer import quantize
from pallas_kernels.arithmetic import round_up
from pallas_kernels.formats import FORMATS

_WEIGHTS_PER_CHUNK = 1 << 18
# Block scales are float16, so they can overflow or underflow. A chunk whose largest magnitude is
# outside this range is dequantized again, to check.
_MIN_SAFE_MAGNITUDE = 1e-3
_MAX_SAFE_MAGNITUDE = 3e4
_UNDERFLOW_ERROR = 0.5  # Above this relative error, a chunk's values count as lost.
# These keys describe the file and not the model, so they are not copied from the source.
_FILE_LEVEL_KEYS = re.compile(
    r"split\.|general\.(architecture|alignment|file_type|quantization_version)$"
)


def write_gguf(
    path: Path, source: Source, header: Header, *, types: Mapping[str, str], num_threads: int
) -> None:
    """Writes the source's model, which has `header`, to `path` with each tensor as in `types`."""
    _write_header(path, source, header, types)
    _write_tensors(path, source, header, types=types, num_threads=num_threads)


def _write_header(path: Path, source: Source, header: Header, types: Mapping[str, str]) -> None:
    writer = GGUFWriter(path, header.architecture)
    for key, value in header.metadata.items():
        if not _FILE_LEVEL_KEYS.match(key):
            _add_metadata(writer, key, value)
    if source.mix:
        file_type = "ALL_F32" if source.mix == "F32" else f"MOSTLY_{source.mix}"
        writer.add_file_type(LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if not source.file:  # Safetensors keep their tokenizer in other files.
        writer.add_name(Path(source.location).name)
        add_vocabulary(writer, source.folder(), vocab_size=header.tensors[EMBEDDING].shape[0])
    for name, info in header.tensors.items():
        writer.add_tensor_info(
            name,
            tensor_shape=info.shape,
            tensor_dtype=np.dtype(np.float32),  # This only says that the shape counts weights.
            tensor_nbytes=replace(info, type=types[name]).nbytes,
            raw_dtype=GGMLQuantizationType[types[name]],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _add_metadata(writer: GGUFWriter, key: str, value: Any) -> None:
    """Adds a value as `read_gguf` gives it. Empty arrays are left out."""
    if isinstance(value, np.ndarray):
        element_type = GGUFValueType["BOOL" if value.dtype == bool else value.dtype.name.upper()]
        if len(value):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, element_type)
    elif type(value) is int:  # llama.cpp accepts only UINT32 for counts.
        value_type = GGUFValueType.UINT32 if 0 <= value < 2**32 else GGUFValueType.INT64
        writer.add_key_value(key, value, value_type)
    elif value != []:
        writer.add_key_value(key, value, GGUFValueType.get_type(value))


def _write_tensors(
    path: Path, source: Source, header: Header, *, types: Mapping[str, str], num_threads: int
) -> None:
    folder = source.folder()
    if source.file:
        tensors = {name: stored(info) for name, info in header.tensors.items()}
    else:
        tensors = read_checkpoint(folder).tensors
    title = f"Quantizing to {source.mix}" if source.mix else "Converting"
    total_bytes = sum(info.nbytes for info in header.tensors.values())
    with (
        TensorReader(folder, header) as reader,
        path.open("r+b") as file,
        ThreadPoolExecutor(num_threads) as pool,
        progress_stage(title, total_bytes) as advance,
    ):
        for name, info in header.tensors.items():
            offset = _pad_to_alignment(file)
            conversion = _TensorConversion(
                name=name,
                reader=reader,
                source=tensors.pop(name),  # This frees what it holds once it is written.
                target=replace(info, type=types[name], offset=offset),
                target_descriptor=file.fileno(),
            )
            conversion.run(pool)
            advance(info.nbytes)
        _pad_to_alignment(file)


@dataclass(frozen=True)
class _TensorConversion:
    """Copies one tensor to the new file, and changes its type."""

    name: str
    reader: TensorReader
    source: LazyTensor
    target: TensorInfo
    target_descriptor: int

    @property
    def rows_per_chunk(self) -> int:
        return max(1, _WEIGHTS_PER_CHUNK // self.target.shape[-1])

    def run(self, pool: ThreadPoolExecutor) -> None:
        first_rows = range(0, self.target.num_rows, self.rows_per_chunk)
        underflows = list(pool.map(self._convert_chunk, first_rows))
        if all(underflows):  # A few tiny rows are harmless beside larger ones.
            raise self._out_of_range_error("small")

    def _convert_chunk(self, first_row: int) -> bool:
        """Writes one chunk of rows. Returns whether its values are too small for the new type."""
        end_row = min(first_row + self.rows_per_chunk, self.target.num_rows)
        data = self.source.read(self.reader, np.arange(first_row, end_row))
        underflowed = False
        if self.target.type != self.source.info.type:
            values = dequantize_to_float32(data, self.source.info.type)
            max_magnitude = max(values.max(), -values.min())
            if not np.isfinite(max_magnitude):
                raise InputError(f"the tensor {self.name} holds NaN or infinite values")
            data = _encode(values, self.target.type)
            if max_magnitude and not _MIN_SAFE_MAGNITUDE < max_magnitude < _MAX_SAFE_MAGNITUDE:
                error = _relative_error(values, data, self.target.type)
                if not np.isfinite(error):
                    raise self._out_of_range_error("large")
                underflowed = error > _UNDERFLOW_ERROR
        offset = self.target.offset + first_row * self.target.row_bytes
        _write_at(self.target_descriptor, data.tobytes(), offset)
        return underflowed

    def _out_of_range_error(self, adjective: str) -> InputError:
        return InputError(
            f"the values of {self.name} are too {adjective} for {self.target.type}; keep them with "
            f"quantization.overrides: [{{match: {self.name}, type: BF16}}]"
        )


def _encode(values: np.ndarray, type_name: str) -> np.ndarray:
    if FORMATS[type_name].codes:
        return quantize(values, FORMATS[type_name])
    with np.errstate(over="ignore"):  # It is a float type, and the caller checks for overflow.
        return gguf.quantize(values, GGMLQuantizationType[type_name])


def _relative_error(values: np.ndarray, encoded: np.ndarray, type_name: str) -> float:
    exact = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = dequantize_to_float32(encoded.view(np.uint8), type_name) - exact
    return float(np.linalg.norm(error) / np.linalg.norm(exact))


def _pad_to_alignment(file: IO[bytes]) -> int:
    """Extends the file with zeros to where the next tensor may start, and returns that offset."""
    return file.truncate(round_up(file.seek(0, os.SEEK_END), gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    remaining = memoryview(data)
    while remaining:  # A full disk first shows as a short write, and only the next one fails.
        num_written = os.pwrite(descriptor, remaining, offset)
        remaining = remaining[num_written:]
        offset += num_written
