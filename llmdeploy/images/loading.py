"""Fetches, decodes and resizes a request's images, within limits."""

import base64
import hashlib
import http.client
import io
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np
from PIL import Image, ImageOps

from llmdeploy.arch.vision import VisionConfig
from llmdeploy.errors import InputError
from llmdeploy.images import image_memory
from llmdeploy.images.image_memory import MAX_PIXELS

MAX_IMAGE_BYTES = 12 << 20
MAX_IMAGES = 64  # in one request
_FETCH_SECONDS = 20
# Placeholder token ids count down from here, far from any id that stands for something else.
_FIRST_PLACEHOLDER_ID = -(1 << 32)

# In one block, a large image is mapped on its own and goes back to the system when it is freed.
Image.core.set_block_size(512 << 20)


@dataclass(frozen=True, eq=False)
class PromptImage:
    load_pixels: Callable[[], np.ndarray]
    columns: int  # of tokens
    rows: int
    digest: bytes = b""  # of its pixels
    start: int = 0  # the position of its first token in the prompt

    @property
    def pixels(self) -> np.ndarray:
        """uint8 [height, width, 3], resized to whole tokens."""
        return self.load_pixels()

    @property
    def end(self) -> int:
        return self.start + self.columns * self.rows

    def ids(self) -> list[int]:
        """Placeholder token ids, by which the prefix cache tells it from any other image."""
        pieces = [self.digest[start : start + 7] for start in range(0, 28, 7)]
        ids = [_FIRST_PLACEHOLDER_ID - int.from_bytes(piece) for piece in pieces]
        return [ids[i % len(ids)] for i in range(self.columns * self.rows)]


def read_image(address: str, vision: VisionConfig, allowed: Sequence[str]) -> PromptImage:
    """`address` is a data URL, or a URL under one of the `allowed` prefixes."""
    data = _bytes_at(address, allowed)
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"an image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    pixels = _resized(data, vision)
    rows = pixels.shape[0] // vision.token_side
    columns = pixels.shape[1] // vision.token_side
    digest = hashlib.sha256(b"%d " % columns + pixels.tobytes()).digest()
    if image_memory.kept.admits(pixels):
        return PromptImage(lambda: pixels, columns, rows, digest)
    # Too many images wait already, so this one is decoded again when its turn comes.
    return PromptImage(lambda: _resized(data, vision), columns, rows, digest)


def _resized(data: bytes, vision: VisionConfig) -> np.ndarray:
    return image_memory.decoder.submit(_decode_and_resize, data, vision).result()


def _decode_and_resize(data: bytes, vision: VisionConfig) -> np.ndarray:
    too_large = InputError(f"an image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            with closing(image):
                return _resize_to_whole_tokens(_upright_rgb(image), vision)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many kinds
        raise InputError("an image is damaged, or is not PNG, JPEG or WebP") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation, and makes transparent parts white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    overlay = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(overlay, mask=overlay)
    return white


def _resize_to_whole_tokens(image: Image.Image, vision: VisionConfig) -> np.ndarray:
    columns, rows = vision.token_grid(*image.size)
    size = (columns * vision.token_side, rows * vision.token_side)
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC))


def _bytes_at(address: str, allowed: Sequence[str]) -> bytes:
    try:
        if address.startswith("data:"):
            return base64.b64decode(address.partition(",")[2] + "==")
        url = urlsplit(address)
        if not any(_is_under(url, urlsplit(prefix)) for prefix in allowed):
            raise InputError(
                "send an image as base64 data, or allow its address in serving.image_sources"
            )
        if url.scheme != "file":
            return _download(url)
        if not (path := Path(unquote(url.path))).is_file():
            raise OSError("no such file")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"cannot read an image: {str(error):.100}") from None


def _is_under(url: SplitResult, prefix: SplitResult) -> bool:
    if (url.scheme, url.netloc.lower()) != (prefix.scheme, prefix.netloc.lower()):
        return False
    path = _path_of(url)
    folder = _path_of(prefix)
    if url.scheme == "file":
        return path.resolve().is_relative_to(folder.resolve())
    return path.is_relative_to(folder) and ".." not in path.parts


def _path_of(url: SplitResult) -> Path:
    return Path(unquote(url.path).replace("\\", "/") or "/")


def _download(url: SplitResult) -> bytes:
    """A redirect could lead anywhere, so it is not followed."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    data = bytearray()
    deadline = time.monotonic() + _FETCH_SECONDS
    with closing(kind(url.netloc, timeout=_FETCH_SECONDS)) as connection:
        connection.request(
            "GET",
            url._replace(scheme="", netloc="", fragment="").geturl(),
            headers={"User-Agent": "llmdeploy"},
        )
        if (response := connection.getresponse()).status != 200:
            raise OSError(f"its server answered {response.status}")
        while len(data) <= MAX_IMAGE_BYTES and (chunk := response.read1(1 << 16)):
            data += chunk
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
    return bytes(data)
