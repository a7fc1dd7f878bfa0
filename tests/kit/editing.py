"""Reads GGUF files, and writes edited copies of them."""

import gguf
import numpy as np
from gguf import GGUFValueType

from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf


def header_of(path):
    return read_gguf(LocalFolder(path.parent), path.name)


def stored_tensors(path):
    """Returns a writable copy of each tensor as it is stored: floats, or quantized bytes."""
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def rewrite(source, target, settings=None, tensors=None, **writer_options):
    """Copies a GGUF file with some metadata (`settings`) and tensors replaced. Returns `target`.

    A tensor of None is removed. Another `general.architecture` drops the old one's keys.
    """
    reader = gguf.GGUFReader(source)
    settings = dict(settings or {})
    old_architecture = reader.fields["general.architecture"].contents()
    architecture = settings.pop("general.architecture", old_architecture)
    writer = gguf.GGUFWriter(target, architecture, **writer_options)

    dropped_prefixes = ("GGUF.", "general.architecture")  # The writer adds these by itself.
    if architecture != old_architecture:
        dropped_prefixes += (f"{old_architecture}.",)
    for key, field in reader.fields.items():
        if not key.startswith(dropped_prefixes) and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in settings.items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)

    old_types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    old_tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    for name, data in (old_tensors | (tensors or {})).items():
        if data is not None:
            is_quantized = data.dtype == np.uint8
            writer.add_tensor(name, data, raw_dtype=old_types[name] if is_quantized else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
