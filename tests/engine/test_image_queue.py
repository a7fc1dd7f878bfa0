from types import SimpleNamespace

import numpy as np
import pytest

from llmdeploy.engine.image_queue import ImageQueue
from llmdeploy.images.loading import PromptImage
from tests.engine.sequences import make_sequence

pytestmark = pytest.mark.quick


def test_each_image_is_encoded_when_it_is_reached_and_dropped_when_it_is_passed():
    def encode(image):
        yield
        return np.full((4, 8), image.start)

    images = [PromptImage(None, columns=2, rows=2, start=start) for start in (1, 5)]
    sequence = make_sequence([0] * 10, images=images)
    queue = ImageQueue(SimpleNamespace(encode=encode))
    queue.advance([sequence])
    assert not sequence.awaits_image and sequence.encoded_image is None

    for image in images:
        sequence.num_computed_tokens = image.start
        assert sequence.awaits_image
        queue.advance([sequence])
        queue.advance([sequence])
        assert not sequence.awaits_image
        assert (sequence.encoded_image.embeddings == image.start).all()

    sequence.num_computed_tokens = images[-1].end
    queue.advance([sequence])
    assert sequence.encoded_image is None
