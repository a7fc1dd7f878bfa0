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
from llmdeploy.images.loading import PromptImage
from llmdeploy.runner.backend import open_devices
from llmdeploy.runner.image_encoder import ImageEncoder
from tests.kit import make_gguf, projectors

PEER = Path(__file__).with_name("mtmd_peer.py")
QUANTIZATIONS = {}, {"projector": "Q8_0"}


def peer(command):
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["seconds"]


def ours(model, projector, quantization, picture):
    keys = {"model": {"source": model, "projector": projector}, "quantization": quantization}
    plan = llmdeploy.plan(keys | {"profile": "cpu"})
    with ThreadPoolExecutor(1) as pool:
        encoder = ImageEncoder(plan.projector, open_devices(plan), pool)
    start = time.perf_counter()
    list(encoder.encode(picture))
    return time.perf_counter() - start


def main(args, folder):
    make_gguf.write("qwen3.6-27b", model := folder / "model.gguf", layers=4)
    print("| File | Tokens | llama.cpp, s | As stored | Q8_0 on loading |\n" + "|---" * 5 + "|")
    for kind in args.types:
        projector = projectors.write(folder / "projector.gguf", projectors.QWEN_27B, 5120, kind)
        for side in map(math.isqrt, args.tokens):
            pixels = np.random.default_rng(0).integers(0, 256, (32 * side, 32 * side, 3), np.uint8)
            np.save(image := folder / "image.npy", pixels)
            command = [args.peer_python, PEER, model, projector, "", image]
            picture = PromptImage(pixels.copy, side, side)
            rounds = [
                (peer(command), *(ours(model, projector, q, picture) for q in QUANTIZATIONS))
                for _ in range(args.rounds)
            ]
            theirs, *times = np.median(rounds, axis=0)
            cells = " | ".join(f"{seconds:.1f} ({theirs / seconds:.2f}x)" for seconds in times)
            print(f"| {kind} | {side * side} | {theirs:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--types", nargs="+", default=["F16", "BF16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
