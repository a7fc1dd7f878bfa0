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
from benchmarks.markdown import print_header, print_row
from llmdeploy.checkpoint.mixes import FLOAT_TYPES, MIX_BASE_TYPES
from llmdeploy.quantize.convert import prepare_gguf
from tests.kit.logits import kl_divergence, recipe

WINDOW_TOKENS = 512
PEER_SCRIPT = """
import ctypes, sys, llama_cpp
source, target, file_type, num_threads = sys.argv[1:]
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = int(file_type)
params.nthread = int(num_threads)
sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)))
"""


def logits_by_window(model_path, text, max_tokens):
    with llmdeploy.load(recipe(model_path, "cpu", context=WINDOW_TOKENS, parallel=1)) as llm:
        tokens = llm.tokenize(text)[:max_tokens]
        starts = range(0, len(tokens), WINDOW_TOKENS)
        return [llm.logits(tokens[start : start + WINDOW_TOKENS]) for start in starts]


def quantize_with_llmdeploy(args, mix, folder):
    plan = llmdeploy.plan(recipe(args.model, "cpu"), [f"quantization.weights={mix}"])
    cache_folder, header = prepare_gguf(plan)
    return cache_folder.fetch(header.tensors["token_embd.weight"].file)


def quantize_with_llama_cpp(args, mix, folder):
    target = folder / "peer.gguf"
    file_type = LlamaFileType[f"MOSTLY_{mix}"].value
    num_threads = len(os.sched_getaffinity(0))
    arguments = [args.model, target, str(file_type), str(num_threads)]
    command = [args.peer_python, "-c", PEER_SCRIPT, *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return target


def compare(args, folder):
    os.environ["LLMDEPLOY_CACHE"] = str(folder)
    text = args.text.read_text()
    exact_logits = logits_by_window(args.model, text, args.tokens)
    print_header("Mix", "MiB", "Seconds", "KL", "llama.cpp's MiB", "Seconds", "KL")
    for mix in args.mixes:
        cells = []
        for quantize in (quantize_with_llmdeploy, quantize_with_llama_cpp):
            start = time.perf_counter()
            path = quantize(args, mix, folder)
            seconds = time.perf_counter() - start
            logits = logits_by_window(path, text, args.tokens)
            mean_kl = np.mean(list(map(kl_divergence, exact_logits, logits, strict=True)))
            cells += [f"{path.stat().st_size / 2**20:.0f}", f"{seconds:.1f}", f"{mean_kl:.4f}"]
            path.unlink()
        print_row(mix, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument(
        "--mixes", nargs="+", default=[mix for mix in MIX_BASE_TYPES if mix not in FLOAT_TYPES]
    )
    parser.add_argument("--tokens", type=int, default=4096)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
