"""The Arm kernels, cross-compiled, and run under qemu-user where that is installed."""

import shutil
import subprocess
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np
import pytest

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.codegen import F32_BYTES, I64_BYTES, Function
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.ops.cpu.microkernel import Microkernel
from llmdeploy.ops.cpu.online_softmax import AttendPage
from llmdeploy.ops.cpu.sizes import is_worth_unpacking
from llmdeploy.ops.cpu.thread_pool import ThreadPool
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.matrix import Matrix
from tests.kit.blocks import random_matrix
from tests.kit.matmul_case import worst_relative_error

COLUMNS = 512
TOKEN_COUNTS = (1, 2, 3)
TYPE_NAMES = ["Q4_0", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS", "MXFP4", "TQ2_0"]
FEATURES = {"portable": "", "neon-dot": "+dotprod", "neon-i8mm": "+dotprod,+i8mm"}
ELF_MACHINE_OFFSET = 18
ELF_AARCH64 = 183
SYS_WRITE = 64
SYS_EXIT = 93
STDOUT = 1


def compile_for_arm(unit):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine("", FEATURES[unit.isa.name], codemodel="small")
    return jit.compile_unit(unit, machine)


@dataclass(frozen=True)
class Program(jit.Unit):
    """Multiplies one tile by each count of tokens, and writes the products to standard output."""

    kernel: Microkernel
    weight_words: tuple
    x_words: tuple

    def emit(self, module):
        fn = Function(module, "_start", arity=0)
        kernel = self.kernel
        num_blocks = COLUMNS // kernel.block
        weights = fn.constant_table("weights", list(self.weight_words))
        x = fn.constant_table("x", list(self.x_words))
        if kernel.unpacked:
            unpacked = fn.stack(num_blocks * kernel.record_bytes)
            fn.call(kernel.unpacker.symbol, weights, num_blocks, unpacked)
            weights = unpacked
        token_addresses = fn.stack(I64_BYTES * kernel.max_tokens)
        out = fn.stack(F32_BYTES * TILE_ROWS * kernel.max_tokens)
        for token in range(kernel.max_tokens):
            source = x + F32_BYTES * COLUMNS * (token % max(TOKEN_COUNTS))
            quantized = fn.stack(kernel.quantizer.row_bytes(COLUMNS))
            fn.call(kernel.quantizer.symbol, source, quantized, COLUMNS)
            fn.store(token_addresses + I64_BYTES * token, quantized)
        for count in TOKEN_COUNTS:
            fn.call(kernel.symbol, weights, num_blocks, token_addresses, count, out, 0)
            system_call(fn, SYS_WRITE, STDOUT, out, F32_BYTES * TILE_ROWS * count)
        system_call(fn, SYS_EXIT, 0, 0, 0)
        fn.finish()


def system_call(fn, number, *operands):
    """llvmlite has no Arm assembler, so `mov x8, x3; svc 0; ret` is given as words."""
    code = fn.constant_table("system_call", [0xAA0303E8, 0xD4000001, 0xD65F03C0])
    fn.module.globals["system_call"].section = ".text.system_call"
    fn.call_indirect(code, *map(fn.integer, (*operands, number)))


def as_words(array):
    return tuple(np.asarray(array).view(np.int32).ravel().tolist())


@pytest.mark.parametrize("name", FEATURES)
def test_the_thread_pool_attention_and_float_weights_compile(name):
    isa = INSTRUCTION_SETS[name]
    attention = AttendPage(
        isa,
        head_dim=64,
        v_head_dim=64,
        sliding_window=0,
        encoding="float16",
        cache_bits=16,
        planes=2,
    )
    for unit in (ThreadPool(isa), Microkernel(isa, FORMATS["BF16"]), attention):
        assert compile_for_arm(unit)[ELF_MACHINE_OFFSET] == ELF_AARCH64


@pytest.mark.quick
def test_the_i8mm_microkernel_compiles():
    kernel = Microkernel(INSTRUCTION_SETS["neon-i8mm"], FORMATS["Q4_0"])
    assert compile_for_arm(kernel)[ELF_MACHINE_OFFSET] == ELF_AARCH64


@pytest.mark.parametrize("name", TYPE_NAMES)
@pytest.mark.parametrize("instruction_set", ["neon-dot", "neon-i8mm"])
def test_products_match_float64(instruction_set, name, tmp_path):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")):
        pytest.skip("needs qemu-user and binutils-aarch64-linux-gnu")
    isa = INSTRUCTION_SETS[instruction_set]
    fmt = FORMATS[name]
    rng = np.random.default_rng(0)
    raw, weights = random_matrix(name, (TILE_ROWS, COLUMNS), rng)
    x = rng.standard_normal((max(TOKEN_COUNTS), COLUMNS), np.float32)
    kernel = Microkernel(isa, fmt, is_worth_unpacking(fmt, instruction_set, num_tokens=512))
    matrix = Matrix.from_gguf(lanes(fmt), raw, weights.shape)
    program = Program(isa, kernel, as_words(matrix.words), as_words(x))

    for number, unit in enumerate([program, kernel, kernel.quantizer, kernel.unpacker]):
        (tmp_path / f"{number}.o").write_bytes(compile_for_arm(unit))
    subprocess.run(["aarch64-linux-gnu-ld", *tmp_path.glob("*.o")], cwd=tmp_path, check=True)
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", "a.out"], cwd=tmp_path)

    actual = np.frombuffer(output, np.float32).reshape(-1, TILE_ROWS)
    expected = np.concatenate([x[:count] @ weights.T for count in TOKEN_COUNTS])
    assert worst_relative_error(actual, expected) < 0.012
