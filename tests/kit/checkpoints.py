"""Writes small checkpoints."""

import json

import numpy as np


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_safetensors(path, tensors):
    type_names = {"float32": "F32", "float16": "F16", "uint8": "U8", "int64": "I64"}
    header = {}
    data = b""
    for name, values in tensors.items():
        header[name] = {
            "dtype": type_names[values.dtype.name],
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + values.nbytes],
        }
        data += np.ascontiguousarray(values).tobytes()
    header_json = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(header_json).to_bytes(8, "little") + header_json + data)
