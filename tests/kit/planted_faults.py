"""Makes a kernel go wrong in every process that a command starts."""

_PROLOGUE = """
import os
from pallas_kernels.mosaic import ops
from pallas_kernels.gemm import project
"""


def environment_with(fault, folder):
    """Returns environment variables with which every Python process first runs `fault`.

    `fault` is code that patches the modules of the prologue. The variables also select an empty
    cache, in which no kernel has passed its check.
    """
    (folder / "sitecustomize.py").write_text(_PROLOGUE + fault)
    return {"PYTHONPATH": str(folder), "LLMDEPLOY_CACHE": str(folder / "cache")}
