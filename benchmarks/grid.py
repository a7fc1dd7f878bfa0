"""Every weight type at 1 to 512 rows, beside llama.cpp's kernels; prints a Markdown table.

    python -m benchmarks.grid --peer-libraries FOLDER [--types TYPE ...] [--instruction-set NAME]

FOLDER is llama_cpp/lib of a natively built llama-cpp-python. A cell is our billions of weights
times rows a second, and the ratio to llama.cpp. The matrix is too large for any cache.
"""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.ggml_peer import Ggml
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.runner.backend import configure_jax
from llmdeploy.spec.machine import instruction_sets, usable_threads
from llmdeploy.tune.probe import product_seconds, random_matrix, seconds
from pallas_kernels.formats import FORMATS
from pallas_kernels.random_blocks import random_blocks

COLUMNS, STREAMED_BYTES, BUDGET = 4096, 400 << 20, 0.05
GROUPS = {(1, 2, 4, 16): None, (64, 512): 4096}  # many rows are bound by arithmetic alone


def row(ggml, ops, name):
    fmt, cells = FORMATS[name], []
    for counts, rows in GROUPS.items():
        rows = rows or STREAMED_BYTES * fmt.block // fmt.nbytes // COLUMNS // 1024 * 1024
        tile = random_blocks(fmt, 32 * COLUMNS // fmt.block, 0.02, np.random.default_rng(0))
        matrix = random_matrix(name, rows, COLUMNS)
        with ggml.product(
            name, np.tile(tile.reshape(32, -1), (rows // 32, 1)), COLUMNS, counts
        ) as peer:
            for count in counts:
                theirs = seconds(partial(peer, count), BUDGET)
                time.sleep(0.03)  # its threads spin for a while
                ours = product_seconds(ops, matrix, count, BUDGET)
                time.sleep(0.01)
                cells.append(f"{count * rows * COLUMNS / ours / 1e9:.0f} ({theirs / ours:.1f}x)")
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-libraries", required=True)
    parser.add_argument("--types", nargs="+", default=list(FORMATS))
    parser.add_argument("--instruction-set", default=instruction_sets()[0])
    args = parser.parse_args()
    configure_jax()
    sizes = [str(count) for counts in GROUPS for count in counts]
    print(f"| Type | {' | '.join(sizes)} |\n{'|---' * (1 + len(sizes))}|")
    library = Ggml(args.peer_libraries, usable_threads())
    for kind in args.types:
        print(row(library, CpuOps(args.instruction_set, usable_threads()), kind), flush=True)
