"""Images and messages for tests of image input."""

import base64
import io

import numpy as np
from PIL import Image

from tests.kit.projectors import GEMMA, QWEN

LANGUAGE_MODELS = {QWEN: "tiny-qwen35", GEMMA: "tiny-gemma4"}


def data_url(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def noise(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def user_message(*parts):
    """Of strings and PIL images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}
