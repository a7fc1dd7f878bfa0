"""Random Q4_K_M models with the sizes of published ones, but mostly fewer layers.

Their tensors are those that our own blocks declare, so they serve to time and compile a family, and
not to check it. llama.cpp refuses a file whose tensors are wrong.
"""

import math
from unittest import mock

import gguf
import numpy as np

from llmdeploy.arch import from_header
from llmdeploy.arch.tensors import Weight
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.mixes import mix_types, type_that_fits
from llmdeploy.runner.weight_rows import random_rows
from tests.kit.gguf_payload import add_tokenizer
from tests.kit.published_settings import PUBLISHED

_WEIGHTS_AT_ONCE = 1 << 22


def write(name, path, *, fill=False):
    """Without `fill`, the tensors' data is a hole in the file."""
    published = PUBLISHED[name]
    model = _model_config(published)
    shapes = {name: spec.shape for name, spec in model.tensors.items() if spec.is_matrix}
    types = {
        name: type_that_fits(type_name, shapes[name][-1])
        for name, type_name in mix_types("Q4_K_M", shapes).items()
    }
    infos = {
        name: TensorInfo(spec.shape, types.get(name, "F32"), file="", offset=0)
        for name, spec in model.tensors.items()
    }
    writer = gguf.GGUFWriter(path, published.architecture)
    for key, value in published.settings.items():
        is_count = type(value) is int  # llama.cpp takes only UINT32 for those
        kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{published.architecture}.{key}", value, kind)
    add_tokenizer(writer, published.vocab_size, "gpt-2", add_bos=False)
    for name, info in infos.items():
        kind = gguf.GGMLQuantizationType[info.type]
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), info.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    offset = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        for name, info in infos.items():
            if fill:
                file.seek(offset)
                _write_random(file, model.tensors[name], info, is_head=name == model.head.anchor)
            offset += writer.ggml_pad(info.nbytes, writer.data_alignment)
        file.truncate(offset)
    return path


def _model_config(published):
    prefix = f"{published.architecture}."
    metadata = {prefix + key: value for key, value in published.settings.items()}
    metadata["general.architecture"] = published.architecture
    present = TensorInfo((published.vocab_size, 1), "F32", file="", offset=0)
    names = ["token_embd.weight", *published.optional_tensors]
    layers = range(published.settings["block_count"])
    tensors = {name.replace("*", str(layer)): present for name in names for layer in layers}
    with mock.patch.object(from_header, "_check_tensors"):
        return from_header.read_model_config(Header("published", metadata, tensors))


def _write_random(file, spec, info, *, is_head):
    make = random_rows(spec, Weight(spec.name, spec.shape), info.type, is_head)
    rows_at_once = min(info.num_rows, math.ceil(_WEIGHTS_AT_ONCE / info.shape[-1]))
    # Repeated rows are as slow to multiply by, and much quicker to make.
    data = make(0, rows_at_once)
    for first in range(0, info.num_rows, rows_at_once):
        file.write(data[: info.num_rows - first].tobytes())
