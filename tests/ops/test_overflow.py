"""Large values are either computed rightly, or fail their own request by name."""

import functools
import queue
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import openai
import pytest

import llmdeploy
from llmdeploy.arch.vision import QWEN
from llmdeploy.llm.options import Options
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.gemm import GemmOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.planner import kernel_choice
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES, DeltaHeads, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import AttentionMetadata, KVCache, Linear, SequenceTable
from tests.images.test_images import asking, noise
from tests.kit import processes, projectors
from tests.kit.blocks import random_matrix
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.logits import divergence, ids, recipe
from tests.kit.reference import Reference

ADVICE = "quantization.kv_cache to bf16 or f32"
LOUD = 383  # the token that overflows in `loud_token`


@pytest.fixture(params=["xla", "gemm", "cpu"])
def ops(request):
    if request.param == "cpu":
        return CpuOps(instruction_sets()[0], threads=2)
    return GemmOps() if request.param == "gemm" else XlaOps()


@pytest.mark.parametrize("name", ["Q4_K", "BF16"])
def test_products_take_any_size_and_keep_a_nan_to_its_row(ops, name):
    rng = np.random.default_rng(0)
    raw, weights = random_matrix(name, (32, 256), rng)
    linear = Linear(Matrix.from_gguf(lanes(FORMATS[name]), raw, weights.shape))
    x = np.float32(rng.standard_normal((18, 256)) * np.logspace(-9, 9, 18)[:, None])
    expected = np.float64(x) @ weights.T
    x[3, 5], x[7, 200], x[9, 31] = np.nan, np.inf, -np.inf
    got = np.asarray(jax.jit(ops.project)(x, [linear], np.int32([18, 0])))
    is_clean = np.isfinite(x).all(1)
    assert not np.isfinite(got[~is_clean]).any()
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors[is_clean].max() < 0.012


@pytest.mark.parametrize(
    ("cache_type", "latent"), [*((name, 0) for name in CACHE_TYPES), ("f16", 32), ("q8_0", 32)]
)
def test_what_a_cache_cannot_hold_spoils_exactly_the_tokens_that_see_it(ops, cache_type, latent):
    heads, kind = Heads(1, 1, 64, 0.1, 32, True, latent_dim=latent), CACHE_TYPES[cache_type]
    empty = {n: jnp.zeros((1, *s), dtype) for n, (s, dtype) in heads.page_shapes(kind).items()}
    cos, sin = np.ones((6, 64), np.float32), np.zeros((6, 64), np.float32)
    tiles, pages = np.int32([[0, 6, 0, 0]]), np.int32([[0]])
    at = AttentionMetadata(
        np.int32([6, 1]), tiles, pages, np.arange(6, dtype=np.int32), cos, sin, 6
    )
    attend = jax.jit(ops.attend, static_argnums=2)

    def result(plane, value):
        qkv = np.full((6, 1 + heads.planes, 64), 1e-3, np.float32)
        qkv[3, plane, 41] = value
        out, _ = attend(qkv.reshape(6, -1), KVCache(kind, **empty), heads, at, None, None)
        return np.asarray(out)

    for plane in range(1, 1 + heads.planes):
        for value in (1.01 * kind.largest, -1.01 * kind.largest, np.nan):
            assert np.isnan(result(plane, value)).any(1).tolist() == [False] * 3 + [True] * 3
    largest = min(kind.largest, 1e30)
    if not latent:  # four equal scores
        assert result(2, -largest)[3, 41] == pytest.approx(-largest / 4, rel=0.01)


def test_a_nan_in_the_delta_rule_spoils_only_later_tokens(ops):
    qkv, gates = np.full((6, 3, 32), 0.1, np.float32), np.full((6, 1), 0.5, np.float32)
    qkv[3] = np.nan
    runs = SequenceTable(np.int32([6, 1]), np.int32([[0, 6, 0, 0]]), np.zeros(6, np.int32))
    rule = jax.jit(ops.delta_rule, static_argnums=4)
    out, states = rule(qkv, -gates, gates, jnp.zeros((1, 1, 32, 32)), DeltaHeads(1, 1, 32), runs)
    assert np.isnan(out).any((1, 2)).tolist() == [False] * 3 + [True] * 3
    assert np.isnan(states).all()


@pytest.fixture(autouse=True)
def one_step_size(monkeypatch, unchecked_kernels):
    """Less to compile."""
    for family in ("cpu", "gemm"):
        monkeypatch.setitem(kernel_choice._STEP_TOKENS, family, (64,))


def small(path, kernels, cache, **serving):
    profile = {"profile": "emulated"} if kernels == "gemm" else {}
    return recipe(path, kernels, cache, **{"context": 64, "parallel": 1} | serving) | profile


@pytest.fixture(scope="module")
def scaled(model_file, tmp_path_factory):
    """The same function as the tiny model, with larger numbers between two matrices."""

    @functools.cache
    def make(first, second, factor):
        source = model_file("tiny-llama", 1)
        stored, first, second = stored_tensors(source), f"blk.0.{first}", f"blk.0.{second}"
        tensors = {first: stored[first] * factor, second: stored[second] / factor}
        return rewrite(source, tmp_path_factory.mktemp("scaled") / "m.gguf", tensors=tensors)

    return make


@pytest.mark.parametrize(
    ("kernels", "cache", "factor", "fits"),
    [
        ("cpu", "f16", 1e5, False),
        ("cpu", "q8_0", 1e5, True),
        ("cpu", "q8_0", 1e7, False),
        ("cpu", "q4_0", 1e6, False),
        ("cpu", "bf16", 1e7, True),
        ("cpu", "f32", 1e7, True),
        ("gemm", "bf16", 1e7, True),
    ],
)
def test_large_values_are_right_or_refused(scaled, kernels, cache, factor, fits):
    path, tokens = scaled("attn_v.weight", "attn_output.weight", factor), ids(40)
    with llmdeploy.load(small(path, kernels, cache)) as llm:
        if fits:
            assert divergence(Reference(path).logits(tokens), llm.logits(tokens)) < 1e-3
            return
        with pytest.raises(llmdeploy.LlmdeployError, match=f"the {cache} KV cache.*{ADVICE}"):
            list(llm.generate(tokens))
        with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
            llm.logits(tokens)


@pytest.mark.parametrize("kernels", ["cpu", "gemm"])
def test_activations_of_millions_need_no_setting(scaled, kernels):
    path, tokens = scaled("ffn_up.weight", "ffn_down.weight", 1e6), ids(40)
    with llmdeploy.load(small(path, kernels, "f16")) as llm:
        assert divergence(Reference(path).logits(tokens), llm.logits(tokens)) < 1e-5


@pytest.fixture(scope="module")
def loud_token(model_file, tmp_path_factory):
    """A model with experts, in which only one token's values are too large for any small cache."""
    source = model_file("tiny-qwen3moe", 2)
    stored = stored_tensors(source)
    embedding, values = stored["token_embd.weight"], stored["blk.0.attn_v.weight"]
    embedding[:, 0], embedding[LOUD, 0], values[:, 0] = 0, 1, 1e9
    tensors = {"token_embd.weight": embedding, "blk.0.attn_v.weight": values}
    return rewrite(source, tmp_path_factory.mktemp("loud") / "m.gguf", tensors=tensors)


def quiet(count, seed):
    return [token % LOUD for token in ids(count, seed)]


def test_a_failure_harms_no_other_request_and_leaves_no_page(loud_token):
    start = quiet(140, 1)
    prompts = [start[:n] + quiet(9, n) for n in (1, 70, 140)]

    def answer(prompt):
        return "".join(llm.generate(prompt, max_tokens=3, temperature=0))

    def fail(prompt):
        with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
            answer(prompt)

    def cached(prompt):
        ended = queue.SimpleQueue()
        request = llm.request(llm.prompter.of_text(prompt), Options(max_tokens=1), ended.put)
        llm.engine.submit(request)
        assert ended.get(timeout=120).finish
        return request.cached

    with llmdeploy.load(small(loud_token, "cpu", "f16", context=256, parallel=3)) as llm:
        fail(start + [LOUD] + start[:60])
        assert [cached(start), cached(start)] == [0, 139]
        alone = list(map(answer, prompts))
        with ThreadPoolExecutor(5) as clients:
            failures = clients.map(fail, [[LOUD, *start], [*start, LOUD]])
            assert list(clients.map(answer, prompts)) == alone and len(list(failures)) == 2


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_http_clients_are_told_a_setting_that_works(loud_token, tmp_path, cache):
    (tmp_path / "r.yaml").write_text(
        f"model: {{source: {loud_token}}}\nquantization: {{kv_cache: {cache}}}\n"
        "serving: {context: 4, parallel: 1}\n"
    )
    with processes.server(tmp_path / "r.yaml") as process:
        client = openai.OpenAI(base_url=process.url, api_key="none", max_retries=0)
        complete = functools.partial(client.completions.create, model="r", max_tokens=1)
        if cache in ("bf16", "f32"):
            assert complete(prompt=[1, 2, LOUD]).usage.completion_tokens == 1
            return
        with pytest.raises(openai.InternalServerError, match=f"{cache} KV cache.*{ADVICE}"):
            complete(prompt=[1, 2, LOUD])
        with pytest.raises(openai.APIError, match=ADVICE):
            list(complete(prompt=[LOUD, 2], stream=True))
        assert complete(prompt=[1, 2, 3]).usage.completion_tokens == 1


def test_the_same_setting_widens_the_vision_encoders_cache(model_file, tmp_path):
    model = model_file("tiny-qwen35")
    plain = projectors.write(tmp_path / "plain.gguf", projectors.TINY[QWEN], 256)
    stored = stored_tensors(plain)
    for name in ("weight", "bias"):
        stored[f"v.blk.0.attn_qkv.{name}"][-144:] *= 1e6
    stored["v.blk.0.attn_out.weight"] /= 1e6
    loud = rewrite(plain, tmp_path / "loud.gguf", tensors=stored)

    def answer(projector, cache):
        files = {"source": model, "projector": str(projector), "image_tokens": 16}
        with llmdeploy.load(small(model, "cpu", cache, context=128) | {"model": files}) as llm:
            return "".join(llm.chat([asking(noise(64, 64))], max_tokens=4, temperature=0))

    with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
        answer(loud, "f16")
    assert answer(loud, "bf16") == answer(plain, "bf16")
