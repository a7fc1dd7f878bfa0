"""What `sizes.py` tells the planner is true of the kernels."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from llmdeploy.ops.cpu import sizes
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS, InstructionSet
from llmdeploy.ops.cpu.microkernel import Microkernel
from llmdeploy.ops.cpu.ops import CpuOps
from pallas_kernels.formats import FORMATS

pytestmark = pytest.mark.quick


def test_it_loads_neither_jax_nor_llvmlite():
    program = "import sys, llmdeploy.ops.cpu.sizes; print({'jax', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_estimate_for_quantized_activations_is_near_their_largest_size():
    quantized_formats = [fmt for fmt in FORMATS.values() if fmt.codes]
    quantizers = [Microkernel(InstructionSet(), fmt).quantizer for fmt in quantized_formats]
    largest = max(quantizer.block_bytes / quantizer.block for quantizer in quantizers)
    assert largest == pytest.approx(sizes.QUANTIZED_ACTIVATION_BYTES, abs=0.02)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_each_instruction_set_fits_the_sizes(name):
    isa = INSTRUCTION_SETS[name]
    assert sizes.MAX_LANES % isa.lanes == 0
    has_int16_dot = type(isa).int16_dot is not InstructionSet.int16_dot
    assert sizes.multiplies_as_int16(FORMATS["BF16"], name, num_tokens=512) == has_int16_dot


def test_an_allocation_has_the_size_that_was_asked_for():
    spec = jax.ShapeDtypeStruct((3, 4096), jnp.float16)
    array = CpuOps("portable", threads=1).allocate(spec)
    assert (array.shape, array.dtype) == (spec.shape, spec.dtype)
