"""The Arm kernels, cross-compiled, and run under qemu-user where that is installed."""

import shutil
import subprocess
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np
import pytest

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import Function
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.ops.cpu.pool import Pool
from llmdeploy.ops.cpu.softmax import Absorb
from llmdeploy.ops.cpu.tile import Tile
from llmdeploy.ops.cpu.unpacking import Unpack, is_worth_unpacking
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.matrix import Matrix
from tests.kit.blocks import random_matrix

COLUMNS, COUNTS = 512, (1, 2, 3)
NAMES = ["Q4_0", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS", "MXFP4", "TQ2_0"]
FEATURES = {"portable": "", "neon-dot": "+dotprod", "neon-i8mm": "+dotprod,+i8mm"}


def compile_for_arm(unit):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine("", FEATURES[unit.isa.name], codemodel="small")
    return jit.compile_unit(unit, machine)


@dataclass(frozen=True)
class Program(jit.Unit):
    """Multiplies one tile by each count of rows, and writes the products to standard output."""

    tile: Tile
    words: tuple
    x: tuple

    def emit(self, module):
        f, tile = Function(module, "_start", 0), self.tile
        form, blocks = tile.activations, COLUMNS // tile.block
        weights, x = f.table("words", list(self.words)), f.table("x", list(self.x))
        if tile.unpacked:
            packed, weights = weights, f.stack(blocks * tile.record_bytes)
            f.call(Unpack(self.isa, tile.format).symbol, packed, blocks, weights)
        rows, out = f.stack(8 * tile.width), f.stack(4 * TILE_ROWS * tile.width)
        for row in range(tile.width):
            rounded = f.stack(form.row_bytes(COLUMNS))
            f.call(form.symbol, x + 4 * COLUMNS * (row % max(COUNTS)), rounded, COLUMNS)
            f.store(rows + 8 * row, rounded)
        for count in COUNTS:
            f.call(tile.symbol, weights, blocks, rows, count, out, 0)
            system_call(f, 64, 1, out, 4 * TILE_ROWS * count)
        system_call(f, 93, 0, 0, 0)
        f.finish()


def system_call(f, number, *operands):
    """llvmlite has no Arm assembler, so `mov x8, x3; svc 0; ret` is given as words."""
    code = f.table("system_call", [0xAA0303E8, 0xD4000001, 0xD65F03C0])
    f.module.globals["system_call"].section = ".text.system_call"
    f.call_at(code, *map(f.integer, (*operands, number)))


@pytest.mark.parametrize("name", FEATURES)
def test_the_pool_attention_and_floats_compile(name):
    isa = INSTRUCTION_SETS[name]
    for unit in (Pool(isa), Tile(isa, FORMATS["BF16"]), Absorb(isa, 64, 64, 0, "float16", 16, 2)):
        assert compile_for_arm(unit)[18] == 183  # ELF's number for AArch64


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("instruction_set", ["neon-dot", "neon-i8mm"])
def test_products_match_float64(instruction_set, name, tmp_path):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")):
        pytest.skip("needs qemu-user and binutils-aarch64-linux-gnu")
    isa, fmt, rng = INSTRUCTION_SETS[instruction_set], FORMATS[name], np.random.default_rng(0)
    raw, values = random_matrix(name, (TILE_ROWS, COLUMNS), rng)
    x = rng.standard_normal((max(COUNTS), COLUMNS), np.float32)
    tile = Tile(isa, fmt, is_worth_unpacking(fmt, isa, 512))
    arrays = np.asarray(Matrix.from_gguf(lanes(fmt), raw, values.shape).words), x
    program = Program(isa, tile, *(tuple(a.view(np.int32).ravel().tolist()) for a in arrays))
    for number, unit in enumerate([program, tile, tile.activations, Unpack(isa, fmt)]):
        (tmp_path / f"{number}.o").write_bytes(compile_for_arm(unit))
    subprocess.run(["aarch64-linux-gnu-ld", *tmp_path.glob("*.o")], cwd=tmp_path, check=True)
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", "a.out"], cwd=tmp_path)
    got = np.frombuffer(output, np.float32).reshape(-1, TILE_ROWS)
    expected = np.concatenate([x[:count] @ values.T for count in COUNTS])
    assert (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 0.012
