"""The vision encoder at Qwen3.6's size beside llama.cpp's; prints a Markdown table.

    python -m benchmarks.vision --peer-python PYTHON [--types F16 BF16] [--tokens N ...]

Both read the same file of random weights. `Q8_0 on loading` is `quantization.projector`. Each
figure is the median of the rounds.
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import llmdeploy
from benchmarks.markdown import print_header, print_row
from llmdeploy.images.loading import PromptImage
from llmdeploy.runner.backend import open_devices
from llmdeploy.runner.image_encoder import ImageEncoder
from tests.kit import make_gguf, projectors

PEER_SCRIPT = Path(__file__).with_name("mtmd_peer.py")
HIDDEN_SIZE = 5120  # of the language model
TOKEN_SIDE_PIXELS = 32


def time_llama_cpp(peer_python, model, projector, pixels_path):
    command = [peer_python, PEER_SCRIPT, model, projector, "", pixels_path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["seconds"]


def time_llmdeploy(model, projector, image, quantization):
    recipe = {
        "model": {"source": model, "projector": projector},
        "quantization": quantization,
        "profile": "cpu",
    }
    plan = llmdeploy.plan(recipe)
    with ThreadPoolExecutor(1) as pool:
        encoder = ImageEncoder(plan.projector, open_devices(plan), pool)
    start = time.perf_counter()
    list(encoder.encode(image))
    return time.perf_counter() - start


def compare_on_square_image(args, model, projector, side_tokens):
    """Returns the table's cells for llama.cpp, and for us with and without quantization."""
    side_pixels = TOKEN_SIDE_PIXELS * side_tokens
    pixels = np.random.default_rng(0).integers(0, 256, (side_pixels, side_pixels, 3), np.uint8)
    pixels_path = model.with_name("image.npy")
    np.save(pixels_path, pixels)
    image = PromptImage(pixels.copy, columns=side_tokens, rows=side_tokens)
    rounds = [
        (
            time_llama_cpp(args.peer_python, model, projector, pixels_path),
            time_llmdeploy(model, projector, image, quantization={}),
            time_llmdeploy(model, projector, image, quantization={"projector": "Q8_0"}),
        )
        for _ in range(args.rounds)
    ]
    peer_seconds, *our_seconds = np.median(rounds, axis=0)
    our_cells = [f"{seconds:.1f} ({peer_seconds / seconds:.2f}x)" for seconds in our_seconds]
    return [f"{peer_seconds:.1f}", *our_cells]


def compare(args, folder):
    model = folder / "model.gguf"
    make_gguf.write("qwen3.6-27b", model, layers=4)
    print_header("File", "Tokens", "llama.cpp, s", "As stored", "Q8_0 on loading")
    for type_name in args.types:
        projector = folder / "projector.gguf"
        projectors.write(projector, projectors.QWEN_27B, HIDDEN_SIZE, type_name)
        for side_tokens in map(math.isqrt, args.tokens):
            cells = compare_on_square_image(args, model, projector, side_tokens)
            print_row(type_name, side_tokens**2, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--types", nargs="+", default=["F16", "BF16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
