"""Small files of large images must not take the process past its plan."""

import base64
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from llmdeploy.images import image_memory, loading
from llmdeploy.images.image_memory import Budget

pytestmark = pytest.mark.quick


def address(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def test_requests_on_many_threads_are_decoded_on_one(monkeypatch, vision):
    decode, threads = loading._upright_rgb, set()

    def watched(image):
        threads.add(threading.get_ident())
        return decode(image)

    monkeypatch.setattr(loading, "_upright_rgb", watched)
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(lambda seed: loading.read_image(address(seed), vision, ()), range(16))
        assert len({picture.digest for picture in read}) == 16
    assert len(threads) == 1


def test_images_beyond_the_budget_are_decoded_again_and_room_comes_back(monkeypatch, vision):
    expected = loading.read_image(address(0), vision, ())
    monkeypatch.setattr(image_memory, "kept", Budget(2 * expected.pixels.nbytes))

    def is_kept(picture):
        return picture.pixels is picture.pixels

    images = [loading.read_image(address(0), vision, ()) for _ in range(3)]
    assert list(map(is_kept, images)) == [True, True, False]
    np.testing.assert_array_equal(images[2].pixels, expected.pixels)
    assert images[2].ids() == expected.ids()
    images.clear()
    gc.collect()
    assert is_kept(loading.read_image(address(0), vision, ()))
