"""Makes a kernel go wrong in every process that a command starts."""

_PROLOGUE = """
import os
from pallas_kernels.mosaic import ops
from pallas_kernels.gemm import project
"""


def environment_with(fault, folder):
    """`fault` is Python that patches those modules. Nothing has passed a check in its cache."""
    (folder / "sitecustomize.py").write_text(_PROLOGUE + fault)
    return {"PYTHONPATH": str(folder), "LLMDEPLOY_CACHE": str(folder / "cache")}
