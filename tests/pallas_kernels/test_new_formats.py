"""Each backend handles a row of the format table, or refuses it by name."""

import os
from dataclasses import replace

import gguf
import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.mixes import FALLBACKS
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.quantize.quantizer import quantize
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels import reference
from pallas_kernels.format_limits import unmet_need
from pallas_kernels.formats import FORMATS, Field, striped
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear
from tests.kit.invented_formats import decode, invented_format, random_bytes

SEEDS = range(int(os.environ.get("LLMDEPLOY_TEST_FORMATS", 24)))
ROWS = 32


@pytest.mark.parametrize("name", FORMATS)
def test_every_kind_of_kernel_takes_every_row(name):
    backends = ["xla", "cpu", "pallas", *(["quantizer"] if name in FALLBACKS else [])]
    assert [unmet_need(FORMATS[name], backend) for backend in backends] == [None] * len(backends)


@pytest.mark.parametrize("name", ["TQ2_0", "Q5_1", "Q2_K", "Q6_K", "IQ4_XS", "IQ3_S", "MXFP4"])
def test_the_plain_decoder_agrees_with_the_gguf_package(name):
    blocks = random_bytes(FORMATS[name], 9, np.random.default_rng(0))
    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(decode(FORMATS[name], blocks), theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_handle_an_invented_row_or_refuse_it(seed):
    fmt, rng = invented_format(seed), np.random.default_rng(seed)
    blocks = random_bytes(fmt, 2 * ROWS, rng)
    weights = decode(fmt, blocks).reshape(ROWS, -1)
    if unmet_need(fmt, "xla"):
        with pytest.raises(ValueError, match=fmt.name):
            lanes(fmt)
        return
    matrix = Matrix.from_gguf(lanes(fmt), blocks, weights.shape)
    decoded = jax.jit(reference.take_rows)(matrix, np.arange(ROWS))
    np.testing.assert_allclose(decoded, weights, atol=1e-6 * np.abs(weights).max())

    # Activations that int8 holds exactly, so that no mistake can hide in the rounding.
    tokens = (2, 32)[seed % 2]  # for many tokens, a tile may be unpacked first
    x = rng.integers(-127, 128, (tokens, weights.shape[1])).astype(np.float32)
    x[:, :: fmt.block] = 127
    sets = instruction_sets()
    for ops in (XlaOps(), CpuOps(sets[seed // 2 % len(sets)], threads=1)):
        operands = x, [Linear(matrix, None, None)], np.int32([tokens, 0])
        if isinstance(ops, CpuOps) and unmet_need(fmt, "cpu"):
            with pytest.raises(ValueError, match=fmt.name):
                ops.project(*operands)
        else:
            error = jax.jit(ops.project)(*operands) - x @ weights.T
            assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(x @ weights.T)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_quantizer_handles_an_invented_row_or_refuses_it(seed):
    fmt = invented_format(seed)
    values = np.random.default_rng(seed).uniform(-1, 1, (8, fmt.block)).astype(np.float32)
    if unmet_need(fmt, "quantizer"):
        with pytest.raises(ValueError, match=fmt.name):
            quantize(values, fmt)
        return
    codes = fmt.codes
    steps = (1 << codes.bits) - 1 if fmt.minimum else 2 * codes.zero
    error = decode(fmt, quantize(values, fmt)) - values
    # Rounding to the nearest of evenly spaced levels leaves a step over the root of 12.
    assert np.sqrt(np.mean(error**2)) < 2 * (2 / steps) / 12**0.5


def test_ternary_weights_become_tq2_0_exactly():
    values = np.random.default_rng(0).integers(-1, 2, (5, 512)).astype(np.float32) / 8
    made = quantize(values, FORMATS["TQ2_0"])
    np.testing.assert_array_equal(gguf.dequantize(made, gguf.GGMLQuantizationType.TQ2_0), values)


def test_the_planner_refuses_a_row_that_its_kernels_lack(model_file, monkeypatch):
    by_table = replace(
        FORMATS["Q8_0"], codes=Field(striped(2, 32, 8, 1)), table=tuple(range(-128, 128))
    )
    monkeypatch.setitem(FORMATS, "Q8_0", by_table)
    recipe = {"model": {"source": model_file("gpt-oss-20b")}, "profile": "h200"}
    for kernels in ("pallas", "cpu"):
        with pytest.raises(InputError, match=f"is Q8_0, which the {kernels} kernels .* a table of"):
            llmdeploy.plan(recipe | {"kernels": kernels})
    assert llmdeploy.plan(recipe | {"kernels": "xla"}).fits
