"""Objects that are equal only to themselves survive pickling."""

import jax
import pytest

from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.runner import pickling
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.lanes import lanes

pytestmark = pytest.mark.quick


def test_the_reader_gets_its_own_formats_layouts_and_instruction_sets():
    q4_k = FORMATS["Q4_K"]
    for value in (q4_k, lanes(q4_k), fragments(q4_k), INSTRUCTION_SETS["avx2"]):
        assert pickling.loads(pickling.dumps(value)) is value


def test_the_readers_devices_replace_the_writers():
    writers, readers = jax.devices("cpu")[:2]
    assert pickling.loads(pickling.dumps([writers], [writers]), [readers]) == [readers]
