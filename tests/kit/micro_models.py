"""Models smaller still than the tiny ones, since the kernels' emulator runs one block at a time."""

from dataclasses import replace
from unittest.mock import patch

from gguf import GGMLQuantizationType as Q

from tests.kit import make_gguf

_SIZES = {"layers": 1, "dim": 64, "heads": 1, "kv_heads": 1, "ff": 64, "expert_ff": 64}


def write(name, path, **sizes):
    """Writes the tiny model `name` at micro size. Its matrices are Q8_0, which has every route."""
    tiny = make_gguf.TINY[name]
    dims = replace(tiny.dims, **(_SIZES | sizes))
    micro = replace(tiny, dims=dims, recipe=lambda *_: Q.Q8_0)
    with patch.dict(make_gguf.MODELS, {name: micro}):
        make_gguf.write(name, path)
    return path
