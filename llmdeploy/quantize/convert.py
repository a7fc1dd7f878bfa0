"""Makes the GGUF file that a Plan runs, a few rows at a time, and keeps it in the cache."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType

from llmdeploy.checkpoint.folders import Folder, LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.safetensors_header import read_config
from llmdeploy.checkpoint.source import Source
from llmdeploy.checkpoint.tensor_data import TensorReader, to_floats
from llmdeploy.checkpoint.tensor_names import EMBEDDING, ROPE_DIVISORS
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import ModelPlan
from llmdeploy.progress import stage
from llmdeploy.quantize.hub_vocabulary import add_vocabulary
from llmdeploy.quantize.quantizer import quantize
from llmdeploy.storage import cache_dir, replacing
from pallas_kernels.formats import FORMATS

Stored = tuple[Folder, Header] | None
_RECIPE_VERSION = 1  # raise it when the same inputs should give another file
_WEIGHTS_AT_ONCE = 1 << 18
# Block scales are float16. Rows whose largest value is outside this range are read back to check.
_SAFE_PEAKS = (1e-3, 3e4)
_LOST_ERROR = 0.5
_REWRITTEN = re.compile(
    r"split\.|general\.(architecture|alignment|file_type|quantization_version)$"
)


def runnable(network: ModelPlan) -> Stored:
    """The GGUF file to load, which is made now if it has to be. None for random weights."""
    source, threads = network.source, network.kernels.threads
    if network.weights == "random":
        if not source.file:
            raise InputError("model.weights: random needs a GGUF source, for its tokenizer")
        return None
    types = {name: tensor.type for name, tensor in network.tensors.items()}
    folder, header = source.folder(), source.header()
    if not source.convert:
        return folder, header
    if types.keys() != header.tensors.keys():
        raise InputError(f"{header.name} has changed since it was planned")
    fingerprint = folder.fingerprint(header.files)
    inputs = (_RECIPE_VERSION, source, fingerprint, sorted(types.items()))
    stem = Path(source.file).stem if source.file else Path(source.location).name
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    path = cache_dir("models") / f"{stem}-{source.mix or 'converted'}-{digest}.gguf"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            for abandoned in path.parent.glob(f"*{digest}*.partial"):
                abandoned.unlink()
            for name in header.files:
                folder.fetch(name)
            with replacing(path) as unfinished:
                _write_header(source, header, types, unfinished)
                _write_tensors(source, header, types, unfinished, threads)
                if folder.fingerprint(header.files) != fingerprint:
                    raise InputError(f"{header.name} changed while it was being converted")
    cached = LocalFolder(path.parent)
    return cached, read_gguf(cached, path.name)


def _write_header(source: Source, header: Header, types: Mapping[str, str], out: Path) -> None:
    label = source.mix
    writer = GGUFWriter(out, header.architecture)
    for key, value in header.metadata.items():
        if not _REWRITTEN.match(key):
            _add_setting(writer, key, value)
    if label:
        writer.add_file_type(LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if not source.file:
        writer.add_name(Path(source.location).name)
        add_vocabulary(writer, source.folder(), header.tensors[EMBEDDING].shape[0])
    for name, info in header.tensors.items():
        nbytes, kind = replace(info, type=types[name]).nbytes, GGMLQuantizationType[types[name]]
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _write_tensors(
    source: Source, header: Header, types: Mapping[str, str], out: Path, threads: int
) -> None:
    folder, label = source.folder(), source.mix
    config = None if source.file else read_config(folder)
    total = sum(info.nbytes for info in header.tensors.values())
    with (
        TensorReader(folder, header) as reader,
        out.open("r+b") as file,
        ThreadPoolExecutor(threads) as pool,
        stage(f"Quantizing to {label}" if label else "Converting", total) as advance,
    ):
        for name, info in header.tensors.items():
            start = file.truncate(GGUFWriter.ggml_pad(file.seek(0, 2), gguf.GGUF_DEFAULT_ALIGNMENT))
            made = replace(info, type=types[name], offset=start)
            if config and name == ROPE_DIVISORS:
                os.pwrite(file.fileno(), config.rope_divisors().tobytes(), start)
                continue
            interleaved = header.architecture == "llama" and re.search(r"\.attn_[qk]\.", name)
            turned = config.head_size if config and interleaved else 0
            step = max(1, _WEIGHTS_AT_ONCE // info.shape[-1] // (turned or 1)) * (turned or 1)
            convert = partial(_convert_rows, reader, name, info, made, turned, step, file.fileno())
            if all(list(pool.map(convert, range(0, info.rows, step)))):
                raise _out_of_range(name, "small", made.type)
            advance(info.nbytes)
        file.truncate(GGUFWriter.ggml_pad(file.seek(0, 2), gguf.GGUF_DEFAULT_ALIGNMENT))


def _convert_rows(
    reader: TensorReader,
    name: str,
    info: TensorInfo,
    made: TensorInfo,
    head_size: int,
    count: int,
    descriptor: int,
    first: int,
) -> bool:
    """Returns whether the rows were so small that they are mostly lost."""
    data, is_lost = reader.rows(info, first, count), False
    if made.type != info.type or head_size:
        values = to_floats(data, info.type)
        peak = max(values.max(), -values.min())
        if not np.isfinite(peak):
            raise InputError(f"the tensor {name} holds NaN or infinite values")
        if head_size:  # the hub's RoPE turns the halves of a head; GGUF's llama turns neighbours
            columns = values.shape[-1] if len(info.shape) > 1 else 1
            halves = values.reshape(-1, 2, head_size // 2, columns)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if FORMATS[made.type].codes:
            data = quantize(values, FORMATS[made.type])
        else:
            with np.errstate(over="ignore"):
                data = gguf.quantize(values, GGMLQuantizationType[made.type])
        if peak and not _SAFE_PEAKS[0] < peak < _SAFE_PEAKS[1]:
            error = _relative_error(values, data, made.type)
            if not np.isfinite(error):
                raise _out_of_range(name, "large", made.type)
            is_lost = error > _LOST_ERROR
    rest, at = memoryview(data.tobytes()), made.offset + first * made.row_bytes
    while rest:  # a full disk first shows as a short write
        written = os.pwrite(descriptor, rest, at)
        rest, at = rest[written:], at + written
    return is_lost


def _relative_error(values: np.ndarray, data: np.ndarray, type_name: str) -> float:
    exact = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = to_floats(data.view(np.uint8), type_name) - exact
    return float(np.linalg.norm(error) / np.linalg.norm(exact))


def _out_of_range(name: str, size: str, type_name: str) -> InputError:
    return InputError(
        f"the values of {name} are too {size} for {type_name}; keep them with "
        f"quantization.overrides: [{{match: {name}, type: BF16}}]"
    )


def _add_setting(writer: GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        element = GGUFValueType["BOOL" if value.dtype == bool else value.dtype.name.upper()]
        if len(value):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, element)
    elif type(value) is int:  # llama.cpp insists on unsigned counts
        writer.add_key_value(key, value, GGUFValueType["UINT32" if 0 <= value < 2**32 else "INT64"])
    elif value != []:
        writer.add_key_value(key, value, GGUFValueType.get_type(value))
