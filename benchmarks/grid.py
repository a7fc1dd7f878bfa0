"""Every weight type at 1 to 512 tokens, beside llama.cpp's kernels; prints a Markdown table.

    python -m benchmarks.grid --peer-libraries FOLDER [--types TYPE ...] [--instruction-set NAME]

FOLDER is llama_cpp/lib of a natively built llama-cpp-python. A cell is our billions of weights
times tokens a second, and the ratio to llama.cpp.
"""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.ggml_peer import Ggml
from benchmarks.markdown import print_header, print_row
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.runner.backend import configure_jax
from llmdeploy.spec.machine import instruction_sets, usable_threads
from llmdeploy.tune.probe import matmul_seconds, random_matrix, seconds
from pallas_kernels.formats import FORMATS
from pallas_kernels.random_blocks import random_blocks

NUM_COLUMNS = 4096
SECONDS_PER_CELL = 0.05
# With few tokens memory bandwidth limits the speed, so the matrix is too large for any cache.
DECODE_TOKEN_COUNTS = (1, 2, 4, 16)
DECODE_MATRIX_BYTES = 400 << 20
# With many tokens arithmetic limits it, and a small matrix will do.
PREFILL_TOKEN_COUNTS = (64, 512)
PREFILL_MATRIX_ROWS = 4096
DISTINCT_ROWS = 32  # llama.cpp's matrix repeats so many random rows


def compare_matmuls(ggml, ops, type_name, num_rows, token_counts):
    """Returns a cell of the table for each number of tokens."""
    weight_format = FORMATS[type_name]
    num_blocks = DISTINCT_ROWS * NUM_COLUMNS // weight_format.block
    blocks = random_blocks(weight_format, num_blocks, 0.02, np.random.default_rng(0))
    gguf_rows = np.tile(blocks.reshape(DISTINCT_ROWS, -1), (num_rows // DISTINCT_ROWS, 1))
    matrix = random_matrix(type_name, num_rows, NUM_COLUMNS)
    cells = []
    with ggml.matmul(type_name, gguf_rows, NUM_COLUMNS, token_counts) as peer_matmul:
        for num_tokens in token_counts:
            # After each side has run, its threads spin for a while.
            peer_seconds = seconds(partial(peer_matmul, num_tokens), SECONDS_PER_CELL)
            time.sleep(0.03)
            our_seconds = matmul_seconds(ops, matrix, num_tokens, SECONDS_PER_CELL)
            time.sleep(0.01)
            rate = num_tokens * num_rows * NUM_COLUMNS / our_seconds / 1e9
            cells.append(f"{rate:.0f} ({peer_seconds / our_seconds:.1f}x)")
    return cells


def decode_matrix_rows(type_name):
    weight_format = FORMATS[type_name]
    num_weights = DECODE_MATRIX_BYTES * weight_format.block // weight_format.nbytes
    return num_weights // NUM_COLUMNS // 1024 * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-libraries", required=True)
    parser.add_argument("--types", nargs="+", default=list(FORMATS))
    parser.add_argument("--instruction-set", default=instruction_sets()[0])
    args = parser.parse_args()
    configure_jax()
    print_header("Type", *DECODE_TOKEN_COUNTS, *PREFILL_TOKEN_COUNTS)
    ggml = Ggml(args.peer_libraries, usable_threads())
    for type_name in args.types:
        ops = CpuOps(args.instruction_set, usable_threads())
        compare = partial(compare_matmuls, ggml, ops, type_name)
        decode_cells = compare(decode_matrix_rows(type_name), DECODE_TOKEN_COUNTS)
        prefill_cells = compare(PREFILL_MATRIX_ROWS, PREFILL_TOKEN_COUNTS)
        print_row(type_name, *decode_cells, *prefill_cells)


if __name__ == "__main__":
    main()
