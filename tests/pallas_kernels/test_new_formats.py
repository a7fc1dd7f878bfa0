"""Each backend either handles a new row of the table `FORMATS`, or refuses it by name."""

import os
from dataclasses import replace

import gguf
import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.mixes import FALLBACK_TYPES
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.quantize.quantizer import quantize
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels import reference
from pallas_kernels.format_limits import unmet_requirement
from pallas_kernels.formats import FORMATS, Field, striped
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from tests.kit.invented_formats import dequantize_bit_by_bit, invented_format, random_bytes

SEEDS = range(int(os.environ.get("LLMDEPLOY_TEST_FORMATS", 24)))
ROWS = 32


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMATS)
def test_every_backend_takes_every_real_format(name):
    backends = ["xla", "cpu", "pallas"]
    if name in FALLBACK_TYPES:
        backends.append("quantizer")
    assert [unmet_requirement(FORMATS[name], backend) for backend in backends] == [None] * len(
        backends
    )


@pytest.mark.quick
@pytest.mark.parametrize("name", ["TQ2_0", "Q5_1", "Q2_K", "Q6_K", "IQ4_XS", "IQ3_S", "MXFP4"])
def test_the_bit_by_bit_formula_agrees_with_the_gguf_package(name):
    blocks = random_bytes(FORMATS[name], 9, np.random.default_rng(0))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(
        dequantize_bit_by_bit(FORMATS[name], blocks), expected, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_handle_an_invented_format_or_refuse_it(seed):
    fmt = invented_format(seed)
    rng = np.random.default_rng(seed)
    blocks = random_bytes(fmt, 2 * ROWS, rng)
    weights = dequantize_bit_by_bit(fmt, blocks).reshape(ROWS, -1)
    if unmet_requirement(fmt, "xla"):
        with pytest.raises(ValueError, match=fmt.name):
            lanes(fmt)
        return
    matrix = Matrix.from_gguf(lanes(fmt), blocks, weights.shape)
    dequantized = jax.jit(reference.take_rows)(matrix, np.arange(ROWS))
    np.testing.assert_allclose(dequantized, weights, atol=1e-6 * np.abs(weights).max())

    # Activations that int8 holds exactly, so that no mistake can hide in the rounding.
    tokens = 32 if seed % 2 else 2  # for many tokens, a tile may be unpacked first
    x = rng.integers(-127, 128, (tokens, weights.shape[1])).astype(np.float32)
    x[:, :: fmt.block] = 127
    sets = instruction_sets()
    for ops in (XlaOps(), CpuOps(sets[seed // 2 % len(sets)], threads=1)):
        operands = (x, [Linear(matrix)], np.int32([tokens, 0]))
        if isinstance(ops, CpuOps) and unmet_requirement(fmt, "cpu"):
            with pytest.raises(ValueError, match=fmt.name):
                ops.project(*operands)
        else:
            error = jax.jit(ops.project)(*operands) - x @ weights.T
            assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(x @ weights.T)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_quantizer_handles_an_invented_format_or_refuses_it(seed):
    fmt = invented_format(seed)
    values = np.random.default_rng(seed).uniform(-1, 1, (8, fmt.block)).astype(np.float32)
    if unmet_requirement(fmt, "quantizer"):
        with pytest.raises(ValueError, match=fmt.name):
            quantize(values, fmt)
        return
    codes = fmt.codes
    steps = (1 << codes.bits) - 1 if fmt.minimum else 2 * codes.zero
    error = dequantize_bit_by_bit(fmt, quantize(values, fmt)) - values
    # Rounding to the nearest of evenly spaced levels leaves an RMS error of step / sqrt(12).
    assert np.sqrt(np.mean(error**2)) < 2 * (2 / steps) / 12**0.5


def test_ternary_weights_become_tq2_0_exactly():
    values = np.random.default_rng(0).integers(-1, 2, (5, 512)).astype(np.float32) / 8
    quantized = quantize(values, FORMATS["TQ2_0"])
    np.testing.assert_array_equal(
        gguf.dequantize(quantized, gguf.GGMLQuantizationType.TQ2_0), values
    )


def test_the_planner_refuses_a_format_that_its_kernels_lack(model_file, monkeypatch):
    q8_0_with_a_table = replace(
        FORMATS["Q8_0"], codes=Field(striped(2, 32, 8, 1)), table=tuple(range(-128, 128))
    )
    monkeypatch.setitem(FORMATS, "Q8_0", q8_0_with_a_table)
    recipe = {"model": {"source": model_file("gpt-oss-20b")}, "profile": "h200"}
    for kernels in ("pallas", "cpu"):
        with pytest.raises(InputError, match=f"is Q8_0, which the {kernels} kernels .* a table of"):
            llmdeploy.plan(recipe | {"kernels": kernels})
    assert llmdeploy.plan(recipe | {"kernels": "xla"}).fits
