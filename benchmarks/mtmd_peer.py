"""llama.cpp's own image path; prints the encoder's seconds and the last logits as JSON.

    python benchmarks/mtmd_peer.py MODEL.gguf PROJECTOR.gguf TEXT PIXELS.npy ...

TEXT holds <__media__> for each image, and without any only the encoder runs. Needs a natively built
llama-cpp-python.
"""

import ctypes
import json
import os
import sys
import time

import llama_cpp as lc
import numpy as np
from llama_cpp import mtmd_cpp as mtmd


def main(model_path, projector, text, *images):
    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(model_path.encode(), lc.llama_model_default_params())
    exact, options = bool(text), mtmd.mtmd_context_params_default()
    options.n_threads, options.warmup, options.image_min_tokens = (
        len(os.sched_getaffinity(0)),
        False,
        8,
    )
    options.flash_attn_type = 0 if exact else options.flash_attn_type
    encoder = mtmd.mtmd_init_from_file(projector.encode(), model, options)
    pixels = [np.load(path) for path in images]
    bitmaps = [
        mtmd.mtmd_bitmap_init(
            p.shape[1], p.shape[0], p.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        )
        for p in pixels
    ]
    prompt, chunks = (text or "<__media__>").encode(), mtmd.mtmd_input_chunks_init()
    given = mtmd.mtmd_input_text(prompt, len(prompt), True, True)
    if mtmd.mtmd_tokenize(
        encoder,
        chunks,
        ctypes.byref(given),
        (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps),
        len(bitmaps),
    ):
        raise SystemExit("mtmd_tokenize failed")
    if not exact:
        parts = (
            mtmd.mtmd_input_chunks_get(chunks, i)
            for i in range(mtmd.mtmd_input_chunks_size(chunks))
        )
        image, start = (
            next(part for part in parts if mtmd.mtmd_input_chunk_get_type(part)),
            time.perf_counter(),
        )
        mtmd.mtmd_encode_chunk(encoder, image)
        return {"seconds": time.perf_counter() - start}
    params = lc.llama_context_default_params()
    params.n_ctx, params.type_k, params.type_v, params.flash_attn_type = 1024, 0, 0, 0
    context, past = lc.llama_init_from_model(model, params), lc.llama_pos(0)
    if mtmd.mtmd_helper_eval_chunks(encoder, context, chunks, 0, 0, 512, True, ctypes.byref(past)):
        raise SystemExit("mtmd_helper_eval_chunks failed")
    return {
        "logits": lc.llama_get_logits_ith(context, -1)[
            : lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
        ]
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
