"""Projectors whose headers are damaged, or describe an encoder that is not supported."""

import random
import shutil

import gguf
import pytest

import llmdeploy
from llmdeploy import InputError
from tests.kit.editing import rewrite
from tests.kit.images import LANGUAGE_MODELS
from tests.kit.projectors import GEMMA

pytestmark = pytest.mark.quick

NUM_TRIALS = 200


def test_another_pooling_size_is_refused(model_file, projector_file, tmp_path):
    settings = {"clip.vision.projector.scale_factor": 2}
    projector = rewrite(projector_file(GEMMA), tmp_path / "mmproj.gguf", settings)
    with pytest.raises(InputError, match="scale_factor must be 3"):
        llmdeploy.plan({"model": {"source": model_file("tiny-gemma4"), "projector": projector}})


def value_offsets(reader):
    """Returns the offset in the file of each byte of the settings' values."""
    offsets = []
    for field in reader.fields.values():
        offset = field.offset
        for index, part in enumerate(field.parts):
            if index in field.data:
                offsets += range(offset, offset + part.nbytes)
            offset += part.nbytes
    return offsets


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_a_fuzzed_header_plans_or_is_refused_by_name(model_file, projector_file, tmp_path, kind):
    path = tmp_path / "fuzzed.gguf"
    shutil.copy(projector_file(kind), path)
    recipe = {"model": {"source": model_file(LANGUAGE_MODELS[kind]), "projector": path}}
    reader = gguf.GGUFReader(projector_file(kind))
    original = path.read_bytes()[: reader.data_offset]
    # Names fill most of a header, so half of the damage is aimed at the settings' values.
    regions = [range(len(original)), value_offsets(reader)]
    rng = random.Random(0)
    num_refused = 0
    for _ in range(NUM_TRIALS):
        header = bytearray(original)
        offset = rng.choice(rng.choice(regions))
        header[offset] = rng.choice([0, 1, 8, 9, 127, 255, rng.randrange(256)])
        with path.open("r+b") as file:
            file.write(header)
        try:
            llmdeploy.plan(recipe)
        except InputError as error:
            assert path.name in str(error), f"byte {offset} was set to {header[offset]}"
            num_refused += 1
    assert NUM_TRIALS / 2 < num_refused < NUM_TRIALS
