"""From an image's URL to its pixels."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import ExifTags, Image

from llmdeploy import InputError
from llmdeploy.images.loading import read_image
from tests.kit.images import data_url, noise

pytestmark = pytest.mark.quick


def test_images_are_read_as_cameras_and_editors_save_them(vision):
    rgb = noise(128, 96)
    grey = rgb.convert("L")
    grey_16_bit = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    transparent = Image.new("LA", rgb.size, (0, 0))
    white = Image.new("L", rgb.size, 255)
    rotated = rgb.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Viewers turn it a quarter turn clockwise.
    cases = [
        (data_url(rotated, "JPEG", exif=exif, quality=100, subsampling=0), rgb),
        (data_url(rgb.convert("CMYK"), "JPEG", quality=100), rgb),
        (data_url(rgb.convert("RGBA"), "WEBP", lossless=True), rgb),
        (data_url(grey), grey),
        (data_url(grey_16_bit), grey),
        (data_url(transparent), white),
    ]
    for url, expected in cases:
        pixels = read_image(url, vision, ()).pixels.astype(int)
        assert np.abs(pixels - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.fixture
def file_server(tmp_path):
    """The URL of a server of the files in `tmp_path`."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_must_lie_within_the_recipes_image_sources(tmp_path, file_server, vision):
    public = tmp_path / "public"
    public.mkdir()
    for folder in (tmp_path, public):
        noise(64, 64).save(folder / "a.png")
    (public / "link.png").symlink_to(tmp_path / "a.png")
    image_sources = (f"{file_server}/public", public.as_uri())

    def assert_refused(url, allowed):
        with pytest.raises(InputError, match="serving.image_sources"):
            read_image(url, vision, allowed)

    for source in image_sources:
        assert read_image(f"{source}/a.png", vision, image_sources).columns == 3
        assert_refused(f"{source}/a.png", allowed=())
        assert_refused(f"{source}/%2e%2e/a.png", allowed=image_sources)
    assert_refused(f"{public.as_uri()}/link.png", allowed=image_sources)


def test_a_bad_image_is_refused_with_the_reason(vision):
    cases = [
        (data_url(noise(64, 64))[:-400], "damaged"),
        (data_url(noise(64, 64), "BMP"), "not PNG, JPEG or WebP"),
        (data_url(Image.new("1", (9000, 9000))), "64,000,000 pixels"),
    ]
    for url, message in cases:
        with pytest.raises(InputError, match=message):
            read_image(url, vision, ())
