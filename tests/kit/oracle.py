"""llama.cpp's float32 logits for every position of a token sequence.

`llama-results` dumps raw logits but reads only text. So it is run on a temporary copy
of the model in which token i is spelled "[i]", and the ids it saw are checked afterwards.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np


class OracleError(RuntimeError):
    """llama.cpp is missing, or could not evaluate the model or the tokens."""


def find_binary(name: str) -> str:
    """Look in $LLAMA_CPP_BIN if that is set, else on PATH."""
    directory = os.environ.get("LLAMA_CPP_BIN") or None
    path = shutil.which(name, path=directory)
    if path is None:
        raise OracleError(f"{name} not found in {directory or 'PATH'}; set LLAMA_CPP_BIN")
    return path


def _copy_with_id_vocab(source: gguf.GGUFReader, out: Path, vocab: int, dequantize: bool) -> None:
    writer = gguf.GGUFWriter(out, source.fields["general.architecture"].contents())
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.")):
            element = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], element)
    writer.add_tokenizer_model("rwkv")  # greedy longest match; adds no BOS
    writer.add_token_list([f"[{i}]" for i in range(vocab)])
    for t in source.tensors:
        kind = gguf.GGMLQuantizationType.F32 if dequantize else t.tensor_type
        nbytes = 4 * t.n_elements if dequantize else t.n_bytes
        writer.add_tensor_info(t.name, t.shape[::-1].tolist(), np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for t in source.tensors:
        writer.write_tensor_data(gguf.dequantize(t.data, t.tensor_type) if dequantize else t.data)
    writer.close()


def logits(
    model: Path,
    tokens: Sequence[int],
    *,
    dequantize: bool = True,
    ubatch: int = 512,
    extra_args: Sequence[str] = (),
) -> np.ndarray:
    """Return [len(tokens), vocab] logits; row i predicts the token after tokens[i].

    With `dequantize`, llama.cpp computes in F32 on the exact values of the quantized weights.
    Without it, its kernels also round activations to 8 bits (unless BLAS takes the batch).
    `ubatch=1` takes the token-by-token path. `extra_args` go to llama.cpp last.
    """
    binary = find_binary("llama-results")
    source = gguf.GGUFReader(model)
    if (shards := source.get_field("split.count")) and shards.contents() > 1:
        raise OracleError(f"{model} is one shard; join them with llama-gguf-split --merge")
    vocab = next((int(t.shape[1]) for t in source.tensors if t.name == "token_embd.weight"), 0)
    ids = [int(token) for token in tokens]
    if not ids or not all(0 <= token < vocab for token in ids):
        raise OracleError(f"need at least one token id, each in [0, {vocab})")
    copy_bytes = sum(4 * t.n_elements if dequantize else t.n_bytes for t in source.tensors)
    if copy_bytes > 16 * 2**30:  # above all, never expand a skeleton
        raise OracleError(f"{model} is too large: its copy takes {copy_bytes / 2**30:.0f} GiB")

    with tempfile.TemporaryDirectory(prefix="oracle-") as directory:
        copy, prompt, result = (Path(directory, name) for name in ("model", "prompt", "result"))
        _copy_with_id_vocab(source, copy, vocab, dequantize)
        prompt.write_text("".join(f"[{token}]" for token in ids))
        size = str(max(len(ids), 256))
        # fmt: off
        command = [
            binary, "-m", str(copy), "-f", str(prompt), "-o", str(result),
            "-c", size, "-b", size, "-ub", str(ubatch), "-t", "1", "-ngl", "0", "--device", "none",
            "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off", *extra_args,
        ]
        # fmt: on
        env = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
        env |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}  # BLAS may ignore -t
        # Build 9222 can reuse its warm-up graph for one-token batches, which corrupts MoE logits.
        env["LLAMA_GRAPH_REUSE_DISABLE"] = "1"
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
        if run.returncode != 0:
            raise OracleError(f"llama-results exited with {run.returncode}:\n{run.stderr[-2000:]}")
        dump = {t.name: np.array(t.data) for t in gguf.GGUFReader(result).tensors}
    if dump["tokens"].tolist() != ids:
        raise OracleError("llama.cpp evaluated other tokens than those given")
    return dump["logits"].reshape(len(ids), vocab)  # the dump declares its axes swapped
