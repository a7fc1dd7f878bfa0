"""The SASS checks must find the faults that they look for, in small listings."""

import pytest

from tests.kit.sass import Sass

pytestmark = pytest.mark.quick

DEQUANTIZE = "HFMA2 R89, R4, R5, R6"
WGMMA = "HGMMA.64x32x16.F32 R24, R88, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"


def loop(*body):
    """The listing of a kernel that repeats these instructions."""
    lines = [*body, "@P0 BRA `(.L_x_0)", WAIT, "EXIT"]
    return Sass(".L_x_0:\n" + "\n".join(f"/*{16 * i:04x}*/ {x} ;" for i, x in enumerate(lines)))


@pytest.mark.parametrize(
    ("body", "hazards"),
    [
        ([DEQUANTIZE, WAIT, WGMMA], 1),
        ([WAIT, DEQUANTIZE, WGMMA], 0),
        ([WGMMA, "LDG.E.128 R36, desc[UR8][R2.64]", WAIT], 1),
        ([WGMMA, "LDG.E.128 R40, desc[UR8][R2.64]", WAIT], 0),
    ],
)
def test_wgmma_hazards(body, hazards):
    assert len(loop(*body).wgmma_hazards()) == hazards


def test_accesses_before_a_dependent_launch_waits():
    weights, activations = "LDG.E.128.CONSTANT R8, [R2.64]", "LDG.E R4, [R2.64]"
    assert not loop(weights, "ACQBULK", activations).early_accesses()
    assert loop(weights, activations, "ACQBULK").early_accesses()
