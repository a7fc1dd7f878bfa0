"""Converts between float32 vectors and the narrower floats that weights and caches store."""

from llmdeploy.ops.cpu.codegen import F16, F32, I8, I16, I32, Value, vector


def load_floats(address: Value, encoding: str, lanes: int) -> Value:
    """Loads numbers in any `Encoding` of `pallas_kernels/formats.py` as a float32 vector."""
    fn = address.fn
    if encoding == "one":
        return fn.constant(vector(F32, lanes), 1)
    if encoding == "float32":
        return fn.load(address, vector(F32, lanes))
    if encoding == "float16":
        return fn.load(address, vector(F16, lanes)).to(F32)
    if encoding == "bfloat16":
        return (fn.load(address, vector(I16, lanes)).to(I32, unsigned=True) << 16).view(F32)
    exponents = fn.load(address, vector(I8, lanes)).to(I32, unsigned=True)  # e8m0
    return (exponents << 23).view(F32)


def encode_floats(values: Value, encoding: str) -> Value:
    """Rounds float32 lanes to the nearest float16 or bfloat16, as bits. Leaves float32 as it is."""
    if encoding == "float16":
        return values.to(F16).view(I16)
    if encoding == "bfloat16":  # ties go to the even neighbour
        bits = values.view(I32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)
    return values
