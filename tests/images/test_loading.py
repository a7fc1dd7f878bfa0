"""From an address to pixels and positions."""

import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jax.scipy.ndimage
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import llmdeploy
from llmdeploy.images.loading import read_image
from tests.kit.images import data_url, noise
from tests.kit.projectors import GEMMA, QWEN

pytestmark = pytest.mark.quick


def test_learned_positions_are_stretched_from_corner_to_corner(vision):
    table, (y, x) = np.random.default_rng(0).random((6, 6)), np.indices((4, 10)).reshape(2, -1)
    rows, shares = vision.embedding.position_lookup(np.stack([y, x], 1))
    expected = jax.scipy.ndimage.map_coordinates(table, [y * 5 / 3, x * 5 / 9], 1, "nearest")
    assert np.allclose((table.ravel()[rows] * shares).sum(1), expected, atol=1e-5)


def test_images_as_cameras_and_editors_save_them(vision):
    plain = noise(128, 96)
    grey, turned = plain.convert("L"), Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    cases = [
        (
            data_url(
                plain.transpose(Image.Transpose.ROTATE_90),
                "JPEG",
                exif=turned,
                quality=100,
                subsampling=0,
            ),
            plain,
        ),
        (data_url(plain.convert("CMYK"), "JPEG", quality=100), plain),
        (data_url(plain.convert("RGBA"), "WEBP", lossless=True), plain),
        (data_url(grey), grey),
        (data_url(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (data_url(Image.new("LA", plain.size, (0, 0))), Image.new("L", plain.size, 255)),
    ]
    for address, expected in cases:
        pixels = read_image(address, vision, ()).pixels.astype(int)
        assert np.abs(pixels - np.asarray(expected.convert("RGB"))).max() <= 4


@given(
    st.integers(1, 60_000),
    st.integers(1, 60_000),
    st.integers(1, 300),
    st.sampled_from([QWEN, GEMMA]),
)
def test_any_size_stays_within_the_token_limit(vision_configs, width, height, most, kind):
    columns, rows = replace(vision_configs[kind], max_image_tokens=most).token_grid(width, height)
    assert 1 <= columns * rows <= most


def test_addresses_need_the_recipes_leave_and_bad_images_say_why(tmp_path, vision):
    (inside := tmp_path / "public").mkdir()
    for folder in (tmp_path, inside):
        noise(64, 64).save(folder / "a.png")
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        roots = f"http://127.0.0.1:{files.server_port}/public", inside.as_uri()
        for root in roots:
            assert read_image(f"{root}/a.png", vision, roots).columns == 3
            for address, allowed in (
                (f"{root}/a.png", ()),
                (f"{root}/%2e%2e/a.png", roots),
                (f"{roots[1]}/link.png", roots),
            ):
                with pytest.raises(llmdeploy.InputError, match="serving.image_sources"):
                    read_image(address, vision, allowed)
        files.shutdown()
    for address, message in (
        (data_url(noise(64, 64))[:-400], "damaged"),
        (data_url(noise(64, 64), "BMP"), "not PNG, JPEG or WebP"),
        (data_url(Image.new("1", (9000, 9000))), "64,000,000 pixels"),
    ):
        with pytest.raises(llmdeploy.InputError, match=message):
            read_image(address, vision, ())
