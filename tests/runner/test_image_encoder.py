"""Image input with random projectors, against llama.cpp."""

import base64
import io
import json
import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import llmdeploy
from llmdeploy.llm.messages import parse_chat
from llmdeploy.llm.options import Options
from llmdeploy.serve.protocols.anthropic import MessagesRequest
from llmdeploy.text.chat import IMAGE_MARK
from llmdeploy.text.prompt_processor import Prompt
from tests.kit import make_gguf, projectors
from tests.kit.images import LANGUAGE_MODELS, data_url, noise, user_message
from tests.kit.logits import recipe
from tests.kit.processes import ROOT, raw, until
from tests.kit.projectors import GEMMA, QWEN


def answer(llm, messages, **options):
    """The request, and the log probabilities of the likeliest tokens at each step."""
    deltas = []
    done = threading.Event()

    def listen(delta):
        deltas.append(delta)
        if isinstance(delta, Exception) or delta.finish_reason:
            done.set()

    prompt = llm.prompt_processor.encode_chat(parse_chat(messages))
    options = Options(3, temperature=0, logprobs=100, ignore_eos=True, **options)
    request = llm.make_request(prompt, options, listen)
    llm.engine.submit(request)
    assert done.wait(120)
    return request, [dict(delta.logprobs.top) for delta in deltas]


def image_recipe(model_file, projector_file, kind, **serving):
    keys = recipe(model_file(LANGUAGE_MODELS[kind]), "cpu", **{"parallel": 2} | serving)
    return keys | {
        "model": keys["model"] | {"projector": projector_file(kind), "image_tokens": 280}
    }


@pytest.fixture(scope="module", params=LANGUAGE_MODELS)
def llm(request, model_file, projector_file):
    with llmdeploy.load(image_recipe(model_file, projector_file, request.param)) as loaded:
        yield loaded


def conversations(vision):
    wide, tall, square = (
        noise(x * vision.token_side, y * vision.token_side, x)
        for x, y in ((16, 5), (6, 13), (14, 14))
    )
    two = [
        user_message(wide, "One"),
        {"role": "assistant", "content": "Yes"},
        user_message("Two", tall),
    ]
    return [*([user_message("What is", image, "this?")] for image in (wide, tall, square)), two]


def rendered(llm, messages, marker):
    parts = llm.prompt_processor.render(parse_chat(messages))[0].split(IMAGE_MARK)
    return marker.join(parts[::2]), parts[1::2]


def test_logits_match_a_recent_llama_cpps(llm, tmp_path):
    python = os.environ.get("LLAMA_CPP_PYTHON") or pytest.skip("no LLAMA_CPP_PYTHON")
    vision, files = llm.plan.projector.model, [Path(s.location, s.file) for s in llm.plan.sources]
    for messages in [*conversations(vision), [user_message(noise(333, 517))]]:
        text, addresses = rendered(llm, messages, "<__media__>")
        images = [tmp_path / f"{i}.npy" for i in range(len(addresses))]
        for path, address in zip(images, addresses, strict=True):
            np.save(path, Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))
        printed = subprocess.run(
            [python, ROOT / "benchmarks/mtmd_peer.py", *files, text, *images],
            capture_output=True,
            check=True,
        )
        logits = np.array(json.loads(printed.stdout)["logits"])
        theirs = logits - np.logaddexp.reduce(logits)
        print(
            worst := max(abs(theirs[token] - p) for token, p in answer(llm, messages)[1][0].items())
        )
        assert worst < 0.03


@pytest.fixture(params=LANGUAGE_MODELS)
def llm_for_old_builds(request, model_file, tmp_path, llama_cpp):
    """Older builds resize Qwen's positions otherwise, and let Gemma's global layers look ahead."""
    kind, _ = request.param, llama_cpp("llama-server")
    path = projectors.write(
        tmp_path / "p.gguf", projectors.TINY[kind], 256, flat_positions=kind == QWEN
    )
    layers = {GEMMA: make_gguf.TINY[LANGUAGE_MODELS[GEMMA]].build.keywords["period"]}.get(kind)
    with llmdeploy.load(
        image_recipe(lambda name: model_file(name, layers), lambda _: path, kind)
    ) as loaded:
        yield loaded


def test_results_match_llama_servers(llm_for_old_builds, llama_cpp):
    llm = llm_for_old_builds
    vision, (model, projector) = (
        llm.plan.projector.model,
        [Path(s.location, s.file) for s in llm.plan.sources],
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer = SimpleNamespace(url=f"http://127.0.0.1:{(port := free.getsockname()[1])}")
    flags = f"--port {port} -c 1024 -np 1 -fa off -ctk f32 -ctv f32 --image-min-tokens 8"
    command = [llama_cpp("llama-server"), "-m", model, "--mmproj", projector, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_healthy(peer))
            marker = raw(peer, "GET", "/props")[1].get("media_marker", "<__media__>")
            for messages in conversations(vision):
                (request, ours), (text, addresses) = (
                    answer(llm, messages),
                    rendered(llm, messages, marker),
                )
                prompt = {
                    "prompt_string": text,
                    "multimodal_data": [url.partition(",")[2] for url in addresses],
                }
                ask = {
                    "prompt": prompt,
                    "n_predict": 3,
                    "temperature": 0,
                    "n_probs": 10,
                    "cache_prompt": False,
                }
                theirs = raw(peer, "POST", "/completion", ask)[1]
                assert theirs["timings"]["prompt_n"] == len(request.prompt)
                for own, step in zip(ours, theirs["completion_probabilities"], strict=False):
                    print(
                        worst := max(
                            abs(own.get(top["id"], -99) - top["logprob"])
                            for top in step["top_logprobs"]
                        )
                    )
                    assert worst < 0.03
        finally:
            process.kill()


def is_healthy(peer):
    with suppress(ConnectionError):
        return raw(peer, "GET", "/health")[0] == 200


def test_the_prefix_cache_tells_images_apart_and_memory_is_as_planned(llm):
    first, second = noise(300, 200, 1), noise(300, 200, 2)
    question = "Tell me all that you can see in it. " * 3  # a hit ends at a whole page
    (_, fresh), (again, repeated), (other, differing) = (
        answer(llm, [user_message("Look:", x, question)]) for x in (first, first, second)
    )
    assert (
        again.output.num_cached_tokens >= again.images[0].end
        and other.output.num_cached_tokens <= other.images[0].start
    )
    assert (
        all(abs(repeated[0][t] - p) < 1e-3 for t, p in list(fresh[0].items())[:50])
        and fresh != differing
    )
    held, planned = llm.memory()["host"], llm.plan.memory["host"]
    assert (held["weights"], held["cache"]) == (planned.weights, planned.cache)


def test_other_streams_go_on_while_an_image_is_encoded(llm, monkeypatch):
    order, encoder = [], llm.engine.image_queue.encoder
    monkeypatch.setattr(
        encoder, "_run", lambda *a, run=encoder._run: order.append("piece") or run(*a)
    )
    prompt = llm.prompt_processor.encode_chat(parse_chat([user_message(noise(900, 900, 3))]))
    stream = llm.make_request(
        Prompt([1]), Options(1000, ignore_eos=True), lambda _: order.append("token")
    )
    seen = llm.make_request(prompt, Options(1), lambda _: order.append("seen"))
    for request in (stream, seen):
        llm.engine.submit(request)
    until(lambda: "seen" in order)
    stream.cancel()
    assert order[: order.index("seen")].count("token") >= order.count("piece") / 3 > 3


def test_anthropics_image_blocks_are_the_same_image(llm):
    image = noise(200, 100)
    block = {
        "type": "image",
        "source": {
            "type": "base64",
            "media_type": "image/png",
            "data": data_url(image).partition(",")[2],
        },
    }
    (prompt,) = MessagesRequest.model_validate(
        {"messages": [{"role": "user", "content": [block]}]}
    ).prompts(llm)
    assert (
        prompt.ids == llm.prompt_processor.encode_chat(parse_chat([user_message(image)])).ids
        and prompt.images
    )
