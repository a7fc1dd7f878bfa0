"""Small files of large images must not take the process past its planned memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from llmdeploy.images import image_memory, loading
from llmdeploy.images.image_memory import Budget
from tests.kit.images import data_url

pytestmark = pytest.mark.quick


def read_random_image(vision, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8)
    return loading.read_image(data_url(Image.fromarray(pixels)), vision, ())


def keeps_pixels(image):
    """An image that does not keep its pixels decodes a new array for each access."""
    return image.pixels is image.pixels


def test_requests_on_many_threads_are_decoded_on_one(monkeypatch, vision):
    decoding_threads = set()
    decode = loading._upright_rgb

    def recording_decode(image):
        decoding_threads.add(threading.get_ident())
        return decode(image)

    monkeypatch.setattr(loading, "_upright_rgb", recording_decode)
    with ThreadPoolExecutor(8) as pool:
        images = pool.map(lambda seed: read_random_image(vision, seed), range(16))
        assert len({image.digest for image in images}) == 16
    assert len(decoding_threads) == 1


def test_images_over_the_budget_are_decoded_again_until_others_are_freed(monkeypatch, vision):
    expected = read_random_image(vision)
    monkeypatch.setattr(image_memory, "kept", Budget(2 * expected.pixels.nbytes))

    images = [read_random_image(vision) for _ in range(3)]
    assert [keeps_pixels(image) for image in images] == [True, True, False]
    np.testing.assert_array_equal(images[2].pixels, expected.pixels)
    assert images[2].ids() == expected.ids()

    images.clear()
    gc.collect()
    assert keeps_pixels(read_random_image(vision))
