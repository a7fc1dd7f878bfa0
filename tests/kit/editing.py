import gguf

from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf


def header_of(path):
    return read_gguf(LocalFolder(path.parent), path.name)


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
    for name, data in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if data is not None:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
