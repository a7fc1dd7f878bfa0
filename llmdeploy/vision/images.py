"""From an image's address to its pixels, within limits. Imports no JAX."""

from __future__ import annotations

import base64
import hashlib
import http.client
import io
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np
from PIL import Image, ImageOps

from llmdeploy.errors import InputError
from llmdeploy.vision.description import Vision

MAX_IMAGE_BYTES, MAX_PIXELS, MAX_IMAGES = 12 << 20, 64_000_000, 64
_FETCH_SECONDS = 20
_FIRST_ID = -(1 << 32)  # far from any id that stands for something else


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: np.ndarray  # uint8 [height, width, 3], in whole tokens
    columns: int
    rows: int
    start: int = 0  # in its prompt

    @property
    def end(self) -> int:
        return self.start + self.columns * self.rows

    def ids(self) -> list[int]:
        """Stand-ins for its tokens, by which the prefix cache tells it from any other picture."""
        digest = hashlib.sha256(b"%d " % self.columns + self.pixels.tobytes()).digest()
        words = [_FIRST_ID - int.from_bytes(digest[at : at + 7]) for at in range(0, 28, 7)]
        return [words[i % 4] for i in range(self.columns * self.rows)]


def read_picture(address: str, vision: Vision, allowed: Sequence[str]) -> Picture:
    if len(data := _bytes_at(address, allowed)) > MAX_IMAGE_BYTES:
        raise InputError(f"an image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    image = _decoded(data)
    columns, rows = vision.grid_for(*image.size)
    resized = image.resize((columns * vision.side, rows * vision.side), Image.Resampling.BICUBIC)
    return Picture(np.asarray(resized), columns, rows)


def _decoded(data: bytes) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    too_large = InputError(f"an image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many kinds
        raise InputError("an image is damaged, or is not PNG, JPEG or WebP") from None


def _bytes_at(address: str, allowed: Sequence[str]) -> bytes:
    try:
        if address.startswith("data:"):
            return base64.b64decode(address.partition(",")[2] + "==")
        url = urlsplit(address)
        if not any(_within(url, urlsplit(prefix)) for prefix in allowed):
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


def _within(url: SplitResult, prefix: SplitResult) -> bool:
    if (url.scheme, url.netloc.lower()) != (prefix.scheme, prefix.netloc.lower()):
        return False
    path, folder = (Path(unquote(each.path).replace("\\", "/") or "/") for each in (url, prefix))
    if url.scheme == "file":
        return path.resolve().is_relative_to(folder.resolve())
    return path.is_relative_to(folder) and ".." not in path.parts


def _download(url: SplitResult) -> bytes:
    """A redirect could lead anywhere, so it is not followed."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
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
