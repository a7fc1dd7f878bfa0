"""Our quantizer beside llama.cpp's: size, seconds, and KL divergence from the 16-bit model.

    python -m benchmarks.quantizing F16.gguf TEXT --peer-python PYTHON [--mixes NAME ...]

PYTHON has a natively built llama-cpp-python. llmdeploy's CPU kernels run all three models.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from gguf import LlamaFileType

import llmdeploy
from llmdeploy.checkpoint.mixes import FLOATS, MIXES
from llmdeploy.quantize.convert import runnable
from tests.kit.logits import divergence, recipe

WINDOW = 512
PEER = """
import ctypes, sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.ftype, options.nthread = map(int, sys.argv[3:])
sys.exit(llama_cpp.llama_model_quantize(*map(str.encode, sys.argv[1:3]), ctypes.byref(options)))
"""


def logits(path, text, tokens):
    with llmdeploy.load(recipe(path, "cpu", context=WINDOW, parallel=1)) as llm:
        ids = llm.tokenize(text)[:tokens]
        return [llm.logits(ids[i : i + WINDOW]) for i in range(0, len(ids), WINDOW)]


def ours(args, mix, folder):
    plan = llmdeploy.plan(recipe(args.model, "cpu"), [f"quantization.weights={mix}"])
    cached, header = runnable(plan)
    return cached.fetch(header.tensors["token_embd.weight"].file)


def theirs(args, mix, folder):
    numbers = LlamaFileType[f"MOSTLY_{mix}"].value, len(os.sched_getaffinity(0))
    command = [args.peer_python, "-c", PEER, args.model, folder / "peer.gguf", *map(str, numbers)]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "peer.gguf"


def main(args, folder):
    os.environ["LLMDEPLOY_CACHE"], text = str(folder), args.text.read_text()
    exact = logits(args.model, text, args.tokens)
    print("| Mix | MiB | Seconds | KL | llama.cpp's MiB | Seconds | KL |\n" + "|---" * 7 + "|")
    for mix in args.mixes:
        cells = [mix]
        for quantize in (ours, theirs):
            start = time.perf_counter()
            path = quantize(args, mix, folder)
            seconds = time.perf_counter() - start
            kl = np.mean(list(map(divergence, exact, logits(path, text, args.tokens))))
            cells += [f"{path.stat().st_size / 2**20:.0f}", f"{seconds:.1f}", f"{kl:.4f}"]
            path.unlink()
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--mixes", nargs="+", default=[mix for mix in MIXES if mix not in FLOATS])
    parser.add_argument("--tokens", type=int, default=4096)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
