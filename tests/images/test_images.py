"""Image input with random projectors, against llama-server."""

import base64
import io
import json
import os
import socket
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import jax.scipy.ndimage
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import llmdeploy
from llmdeploy.arch.vision import GEMMA, QWEN, VisionConfig
from llmdeploy.images.loading import read_image
from llmdeploy.images.patches import position_mix
from llmdeploy.llm.messages import read_chat
from llmdeploy.llm.options import Options
from llmdeploy.serve.protocols.anthropic import Messages
from llmdeploy.text.chat import IMAGE_MARK
from llmdeploy.text.prompting import Prompt
from tests.kit import make_gguf, projectors
from tests.kit.logits import recipe
from tests.kit.processes import ROOT, raw, until

MODELS = {QWEN: "tiny-qwen35", GEMMA: "tiny-gemma4"}
SMALL = VisionConfig(**vars(projectors.TINY[QWEN]) | {"max_image_tokens": 64})


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def noise(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def asking(*parts, role="user"):
    content = [
        {"type": "text", "text": p}
        if isinstance(p, str)
        else {"type": "image_url", "image_url": {"url": encoded(p)}}
        for p in parts
    ]
    return {"role": role, "content": content}


def answer(llm, messages, **options):
    """The request, and the log probabilities of the likeliest tokens at each step."""
    pieces, done = [], threading.Event()
    prompt = llm.prompter.of_chat(read_chat(messages))
    listen = lambda piece: pieces.append(piece) or getattr(piece, "finish", True) and done.set()  # noqa: E731
    llm.engine.submit(
        request := llm.request(
            prompt, Options(3, temperature=0, logprobs=100, ignore_eos=True, **options), listen
        )
    )
    assert done.wait(120)
    return request, [dict(piece.odds.top) for piece in pieces]


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    return {
        kind: projectors.write(folder / f"{kind}.gguf", vision, 256)
        for kind, vision in projectors.TINY.items()
    }


def seeing(model_file, projector, kind, **serving):
    keys = recipe(model_file(MODELS[kind]), "cpu", **{"parallel": 2} | serving)
    return keys | {"model": keys["model"] | {"projector": projector[kind], "image_tokens": 280}}


@pytest.fixture(scope="module", params=MODELS)
def llm(request, model_file, projector):
    with llmdeploy.load(seeing(model_file, projector, request.param)) as loaded:
        yield loaded


def conversations(vision):
    wide, tall, square = (
        noise(x * vision.side, y * vision.side, x) for x, y in ((16, 5), (6, 13), (14, 14))
    )
    two = [asking(wide, "One"), {"role": "assistant", "content": "Yes"}, asking("Two", tall)]
    return [*([asking("What is", image, "this?")] for image in (wide, tall, square)), two]


def rendered(llm, messages, marker):
    parts = llm.prompter.render(read_chat(messages))[0].split(IMAGE_MARK)
    return marker.join(parts[::2]), parts[1::2]


def test_logits_match_a_recent_llama_cpps(llm, tmp_path):
    python = os.environ.get("LLAMA_CPP_PYTHON") or pytest.skip("no LLAMA_CPP_PYTHON")
    vision, files = llm.plan.projector.vision, [Path(s.location, s.file) for s in llm.plan.sources]
    for messages in [*conversations(vision), [asking(noise(333, 517))]]:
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


@pytest.fixture(params=MODELS)
def neutral(request, model_file, tmp_path, llama_cpp):
    """Older builds resize Qwen's positions otherwise, and let Gemma's global layers look ahead."""
    kind, _ = request.param, llama_cpp("llama-server")
    path = projectors.write(
        tmp_path / "p.gguf", projectors.TINY[kind], 256, flat_positions=kind == QWEN
    )
    layers = {GEMMA: make_gguf.TINY[MODELS[GEMMA]].build.keywords["period"]}.get(kind)
    with llmdeploy.load(
        seeing(lambda name: model_file(name, layers), {kind: path}, kind)
    ) as loaded:
        yield loaded


def test_results_match_llama_servers(neutral, llama_cpp):
    llm = neutral
    vision, (model, projector) = (
        llm.plan.projector.vision,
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
    said = "Tell me all that you can see in it. " * 3  # a hit ends at a whole page
    (_, fresh), (again, repeated), (other, differing) = (
        answer(llm, [asking("Look:", x, said)]) for x in (first, first, second)
    )
    assert again.cached >= again.images[0].end and other.cached <= other.images[0].start
    assert (
        all(abs(repeated[0][t] - p) < 1e-3 for t, p in list(fresh[0].items())[:50])
        and fresh != differing
    )
    held, planned = llm.memory()["host"], llm.plan.memory["host"]
    assert (held["weights"], held["cache"]) == (planned.weights, planned.cache)


def test_other_streams_go_on_while_an_image_is_encoded(llm, monkeypatch):
    order, encoder = [], llm.engine.seeing.encoder
    monkeypatch.setattr(
        encoder, "_run", lambda *a, run=encoder._run: order.append("piece") or run(*a)
    )
    prompt = llm.prompter.of_chat(read_chat([asking(noise(900, 900, 3))]))
    stream = llm.request(
        Prompt([1]), Options(1000, ignore_eos=True), lambda _: order.append("token")
    )
    seen = llm.request(prompt, Options(1), lambda _: order.append("seen"))
    for request in (stream, seen):
        llm.engine.submit(request)
    until(lambda: "seen" in order)
    stream.ended = True
    assert order[: order.index("seen")].count("token") >= order.count("piece") / 3 > 3


def test_anthropics_image_blocks_are_the_same_picture(llm):
    image = noise(200, 100)
    block = {
        "type": "image",
        "source": {
            "type": "base64",
            "media_type": "image/png",
            "data": encoded(image).partition(",")[2],
        },
    }
    (prompt,) = Messages.model_validate(
        {"messages": [{"role": "user", "content": [block]}]}
    ).prompts(llm)
    assert prompt.ids == llm.prompter.of_chat(read_chat([asking(image)])).ids and prompt.images


def test_learned_positions_are_stretched_from_corner_to_corner():
    table, (y, x) = np.random.default_rng(0).random((6, 6)), np.indices((4, 10)).reshape(2, -1)
    rows, shares = position_mix(np.stack([y, x], 1), SMALL)
    expected = jax.scipy.ndimage.map_coordinates(table, [y * 5 / 3, x * 5 / 9], 1, "nearest")
    assert np.allclose((table.ravel()[rows] * shares).sum(1), expected, atol=1e-5)


def test_images_as_cameras_and_editors_save_them():
    plain = noise(128, 96)
    grey, turned = plain.convert("L"), Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    cases = [
        (
            encoded(
                plain.transpose(Image.Transpose.ROTATE_90),
                "JPEG",
                exif=turned,
                quality=100,
                subsampling=0,
            ),
            plain,
        ),
        (encoded(plain.convert("CMYK"), "JPEG", quality=100), plain),
        (encoded(plain.convert("RGBA"), "WEBP", lossless=True), plain),
        (encoded(grey), grey),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(Image.new("LA", plain.size, (0, 0))), Image.new("L", plain.size, 255)),
    ]
    for address, expected in cases:
        pixels = read_image(address, SMALL, ()).pixels.astype(int)
        assert np.abs(pixels - np.asarray(expected.convert("RGB"))).max() <= 4


@given(
    st.integers(1, 60_000),
    st.integers(1, 60_000),
    st.integers(1, 300),
    st.sampled_from([QWEN, GEMMA]),
)
def test_any_size_stays_within_the_token_limit(width, height, most, kind):
    columns, rows = VisionConfig(
        **vars(projectors.TINY[kind]) | {"max_image_tokens": most}
    ).grid_for(width, height)
    assert 1 <= columns * rows <= most


def test_addresses_need_the_recipes_leave_and_bad_images_say_why(tmp_path):
    (inside := tmp_path / "public").mkdir()
    for folder in (tmp_path, inside):
        noise(64, 64).save(folder / "a.png")
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        roots = f"http://127.0.0.1:{files.server_port}/public", inside.as_uri()
        for root in roots:
            assert read_image(f"{root}/a.png", SMALL, roots).columns == 3
            for address, allowed in (
                (f"{root}/a.png", ()),
                (f"{root}/%2e%2e/a.png", roots),
                (f"{roots[1]}/link.png", roots),
            ):
                with pytest.raises(llmdeploy.InputError, match="serving.image_sources"):
                    read_image(address, SMALL, allowed)
        files.shutdown()
    for address, message in (
        (encoded(noise(64, 64))[:-400], "damaged"),
        (encoded(noise(64, 64), "BMP"), "not PNG, JPEG or WebP"),
        (encoded(Image.new("1", (9000, 9000))), "64,000,000 pixels"),
    ):
        with pytest.raises(llmdeploy.InputError, match=message):
            read_image(address, SMALL, ())


def test_planning_counts_the_projector_and_refuses_a_wrong_one(
    model_file, projector, smollm2, tmp_path
):
    keys = seeing(model_file, projector, QWEN) | {"kernels": "auto", "profile": "h100"}
    on_gpu, on_cpu = (
        llmdeploy.plan(keys, rules) for rules in ([], ["placement=[{match: 'v.*', to: cpu}]"])
    )
    assert (on_gpu.projector.site, on_cpu.projector.site) == ("gpu:0", "cpu")
    assert 0.95 < on_cpu.memory["host"].weights / projector[QWEN].stat().st_size < 1.15
    assert on_gpu.memory["gpu:0"].scratch > on_cpu.memory["gpu:0"].scratch
    for path, message in (
        (projector[GEMMA], "is for gemma4 models, not qwen35"),
        (projectors.write(tmp_path / "wide.gguf", SMALL, 512), "width 512, and this one's is 256"),
        (model_file("tiny-llama"), "not a projector"),
    ):
        with pytest.raises(llmdeploy.InputError, match=f"model.projector: .*{message}"):
            llmdeploy.plan(keys, [f"model.projector={path}"])
    with pytest.raises(llmdeploy.InputError, match="takes no images"):
        smollm2.chat([asking(noise(64, 64))])
