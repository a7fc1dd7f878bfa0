"""The logprobs after an image, with random projectors, compared with llama.cpp's."""

import base64
import io
import json
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from llmdeploy.llm.messages import parse_chat
from llmdeploy.text.chat import IMAGE_MARK
from tests.kit import make_gguf, projectors
from tests.kit.images import LANGUAGE_MODELS, noise, user_message
from tests.kit.processes import ROOT, raw, until
from tests.kit.projectors import GEMMA, QWEN
from tests.runner.image_requests import generate_logprobs, load_with_projector

LOGPROB_TOLERANCE = 0.03
DEFAULT_MEDIA_MARKER = "<__media__>"  # It stands for an image in a prompt for llama.cpp.


def conversations(vision):
    """Returns chats whose images are whole tokens in size, so that neither program resizes them."""

    def image_of(columns, rows):
        return noise(columns * vision.token_side, rows * vision.token_side, seed=columns)

    wide = image_of(16, 5)
    tall = image_of(6, 13)
    square = image_of(14, 14)
    with_one_image = [[user_message("What is", image, "this?")] for image in (wide, tall, square)]
    with_two_images = [
        user_message(wide, "One"),
        {"role": "assistant", "content": "Yes"},
        user_message("Two", tall),
    ]
    return [*with_one_image, with_two_images]


def render_for_llama_cpp(llm, messages, media_marker):
    """Returns the prompt with the marker in place of each image, and the images in base64."""
    parts = llm.prompt_processor.render(parse_chat(messages))[0].split(IMAGE_MARK)
    texts, urls = parts[::2], parts[1::2]
    return media_marker.join(texts), [url.partition(",")[2] for url in urls]


def mtmd_logprobs(python, llm, messages, folder):
    """Returns the logprobs of the first generated token, from llama.cpp's library libmtmd."""
    text, images = render_for_llama_cpp(llm, messages, DEFAULT_MEDIA_MARKER)
    image_paths = [folder / f"{index}.npy" for index in range(len(images))]
    for path, image in zip(image_paths, images, strict=True):
        np.save(path, Image.open(io.BytesIO(base64.b64decode(image))))
    model_paths = [Path(source.location, source.file) for source in llm.plan.sources]
    command = [python, ROOT / "benchmarks/mtmd_peer.py", *model_paths, text, *image_paths]
    result = subprocess.run(command, capture_output=True, check=True)
    logits = np.array(json.loads(result.stdout)["logits"])
    return logits - np.logaddexp.reduce(logits)


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_logprobs_match_a_recent_llama_cpp(model_file, projector_file, tmp_path, kind):
    python = os.environ.get("LLAMA_CPP_PYTHON")
    if not python:
        pytest.skip("no LLAMA_CPP_PYTHON")
    with load_with_projector(model_file(LANGUAGE_MODELS[kind]), projector_file(kind)) as llm:
        needs_resizing = [user_message(noise(333, 517))]
        for messages in [*conversations(llm.plan.projector.model), needs_resizing]:
            theirs = mtmd_logprobs(python, llm, messages, tmp_path)
            _, ours = generate_logprobs(llm, messages)
            difference = max(abs(theirs[token] - logprob) for token, logprob in ours[0].items())
            print(difference)
            assert difference < LOGPROB_TOLERANCE


def files_for_older_builds(kind, model_file, folder):
    """Returns a model and a projector that avoid what older builds of llama.cpp do differently.

    They interpolate Qwen's position embeddings in another way, so those are all equal here. They
    let Gemma's global layers attend ahead within an image, so only its last layer is global here.
    """
    name = LANGUAGE_MODELS[kind]
    layers = make_gguf.TINY[name].build.keywords["period"] if kind == GEMMA else None
    projector = projectors.write(
        folder / "mmproj.gguf", projectors.TINY[kind], output_size=256, flat_positions=kind == QWEN
    )
    return model_file(name, layers), projector


def is_healthy(server):
    try:
        status = raw(server, "GET", "/health")[0]
    except ConnectionError:
        return False
    return status == 200


@contextmanager
def llama_server(program, model, projector):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    flags = f"--port {port} -c 1024 -np 1 -fa off -ctk f32 -ctv f32 --image-min-tokens 8"
    command = [program, "-m", model, "--mmproj", projector, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_healthy(server))
            yield server
        finally:
            process.kill()


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_logprobs_match_llama_server(model_file, llama_cpp, tmp_path, kind):
    program = llama_cpp("llama-server")
    model, projector = files_for_older_builds(kind, model_file, tmp_path)
    with (
        load_with_projector(model, projector) as llm,
        llama_server(program, model, projector) as server,
    ):
        media_marker = raw(server, "GET", "/props")[1].get("media_marker", DEFAULT_MEDIA_MARKER)
        for messages in conversations(llm.plan.projector.model):
            request, our_steps = generate_logprobs(llm, messages)
            text, images = render_for_llama_cpp(llm, messages, media_marker)
            body = {
                "prompt": {"prompt_string": text, "multimodal_data": images},
                "n_predict": 3,
                "temperature": 0,
                "n_probs": 10,
                "cache_prompt": False,
            }
            response = raw(server, "POST", "/completion", body)[1]
            assert response["timings"]["prompt_n"] == len(request.prompt)
            for ours, theirs in zip(our_steps, response["completion_probabilities"], strict=False):
                difference = max(
                    abs(ours.get(top["id"], -np.inf) - top["logprob"])
                    for top in theirs["top_logprobs"]
                )
                print(difference)
                assert difference < LOGPROB_TOLERANCE
