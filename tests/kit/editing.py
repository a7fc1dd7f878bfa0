import gguf
import numpy as np

from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf


def header_of(path):
    return read_gguf(LocalFolder(path.parent), path.name)


def stored_tensors(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def rewrite(source, target, settings=None, tensors=None, **writer_options):
    """Copies a GGUF file with some settings and tensors replaced. None removes a tensor."""
    reader, settings = gguf.GGUFReader(source), dict(settings or {})
    stored = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, settings.pop("general.architecture", stored), **writer_options)
    for key, field in reader.fields.items():
        dropped = ("GGUF.", "general.architecture", *[f"{stored}."] * (writer.arch != stored))
        if not key.startswith(dropped) and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in settings.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    for name, data in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=types[name] if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
