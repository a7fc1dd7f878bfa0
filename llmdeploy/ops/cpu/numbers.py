"""Loads and stores of 8-, 16- and 32-bit floats as float32 vectors."""

from __future__ import annotations

from llmdeploy.ops.cpu.code import F16, F32, I8, I16, I32, Value, vector


def load_floats(address: Value, encoding: str, lanes: int) -> Value:
    f = address.f
    if encoding == "one":
        return f.constant(vector(F32, lanes), 1)
    if encoding in ("float32", "float16"):
        return f.load(address, vector(F32 if encoding == "float32" else F16, lanes)).to(F32)
    if encoding == "bfloat16":
        return (f.load(address, vector(I16, lanes)).to(I32, unsigned=True) << 16).view(F32)
    exponents = f.load(address, vector(I8, lanes)).to(I32, unsigned=True)
    return (exponents << 23).view(F32)


def narrow(values: Value, encoding: str) -> Value:
    """Rounds float32 lanes to the nearest value of the encoding."""
    if encoding == "float16":
        return values.to(F16).view(I16)
    if encoding == "bfloat16":
        bits = values.view(I32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
    return values
