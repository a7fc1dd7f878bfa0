"""Runs images through llama.cpp's own multimodal library, and prints the result as JSON.

    python benchmarks/mtmd_peer.py MODEL.gguf PROJECTOR.gguf TEXT PIXELS.npy ...

TEXT holds <__media__> for each image, and the result is the logits after it. If TEXT is empty, only
the encoder runs, and the result is its time. Needs a natively built llama-cpp-python.
"""

import ctypes
import json
import os
import sys
import time

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

IMAGE_MARKER = "<__media__>"
FLASH_ATTENTION_OFF = 0
GGML_TYPE_F32 = 0
CONTEXT = 1024
BATCH_TOKENS = 512


def load_encoder(model, projector_path, exact):
    params = mtmd.mtmd_context_params_default()
    params.n_threads = len(os.sched_getaffinity(0))
    params.warmup = False
    params.image_min_tokens = 8
    if exact:
        params.flash_attn_type = FLASH_ATTENTION_OFF
    return mtmd.mtmd_init_from_file(projector_path.encode(), model, params)


def tokenize(encoder, text, images):
    """Returns the prompt as chunks of text and of images."""
    bitmaps = []
    for pixels in images:
        height, width, _ = pixels.shape
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmaps.append(mtmd.mtmd_bitmap_init(width, height, data))
    bitmap_array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
    prompt = text.encode()
    input_text = mtmd.mtmd_input_text(prompt, len(prompt), True, True)
    chunks = mtmd.mtmd_input_chunks_init()
    if mtmd.mtmd_tokenize(encoder, chunks, ctypes.byref(input_text), bitmap_array, len(bitmaps)):
        raise SystemExit("mtmd_tokenize failed")
    return chunks


def time_first_image(encoder, chunks):
    for index in range(mtmd.mtmd_input_chunks_size(chunks)):
        chunk = mtmd.mtmd_input_chunks_get(chunks, index)
        if mtmd.mtmd_input_chunk_get_type(chunk):  # the type of text is 0
            start = time.perf_counter()
            mtmd.mtmd_encode_chunk(encoder, chunk)
            return time.perf_counter() - start
    raise SystemExit("the prompt has no image")


def last_logits(model, encoder, chunks):
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = CONTEXT
    params.type_k = params.type_v = GGML_TYPE_F32
    params.flash_attn_type = FLASH_ATTENTION_OFF
    context = llama_cpp.llama_init_from_model(model, params)
    end_position = ctypes.byref(llama_cpp.llama_pos(0))
    if mtmd.mtmd_helper_eval_chunks(
        encoder, context, chunks, 0, 0, BATCH_TOKENS, True, end_position
    ):
        raise SystemExit("mtmd_helper_eval_chunks failed")
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return llama_cpp.llama_get_logits_ith(context, -1)[:vocab_size]


def main(model_path, projector_path, text, *image_paths):
    llama_cpp.llama_backend_init()
    model_params = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(model_path.encode(), model_params)
    encoder = load_encoder(model, projector_path, exact=bool(text))
    images = [np.load(path) for path in image_paths]
    chunks = tokenize(encoder, text or IMAGE_MARKER, images)
    if text:
        print(json.dumps({"logits": last_logits(model, encoder, chunks)}))
    else:
        print(json.dumps({"seconds": time_first_image(encoder, chunks)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
