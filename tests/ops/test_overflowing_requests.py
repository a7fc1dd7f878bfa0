"""A request with large values is either computed rightly, or fails alone and says what to set."""

import functools
import queue
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import llmdeploy
from llmdeploy.llm.options import Options
from llmdeploy.planner import kernel_choice
from pallas_kernels.heads import CACHE_TYPES
from tests.kit import processes, projectors
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.images import noise, user_message
from tests.kit.logits import kl_divergence, random_tokens, recipe
from tests.kit.projectors import QWEN
from tests.kit.reference import Reference

ADVICE = "quantization.kv_cache to bf16 or f32"
BAD_TOKEN = 383  # the token that overflows in `overflowing_model`


@pytest.fixture(autouse=True)
def one_step_size(monkeypatch, unchecked_kernels):
    """With one size of step, there is less to compile."""
    for family in ("cpu", "gemm"):
        monkeypatch.setitem(kernel_choice._STEP_TOKENS, family, (64,))


def small_recipe(path, kernels, cache, **serving):
    profile = {"profile": "emulated"} if kernels == "gemm" else {}
    return recipe(path, kernels, cache, **{"context": 64, "parallel": 1} | serving) | profile


@pytest.fixture(scope="module")
def rescaled_model(model_file, tmp_path_factory):
    """Multiplies one matrix and divides the next, which changes only the numbers between them."""

    @functools.cache
    def make(first, second, factor):
        source = model_file("tiny-llama", 1)
        stored = stored_tensors(source)
        first = f"blk.0.{first}"
        second = f"blk.0.{second}"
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
def test_large_values_are_right_or_refused(rescaled_model, kernels, cache, factor, fits):
    path = rescaled_model("attn_v.weight", "attn_output.weight", factor)
    tokens = random_tokens(40)
    with llmdeploy.load(small_recipe(path, kernels, cache)) as llm:
        if fits:
            assert kl_divergence(Reference(path).logits(tokens), llm.logits(tokens)) < 1e-3
            return
        with pytest.raises(llmdeploy.LlmdeployError, match=f"the {cache} KV cache.*{ADVICE}"):
            list(llm.generate(tokens))
        with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
            llm.logits(tokens)


@pytest.mark.parametrize("kernels", ["cpu", "gemm"])
def test_activations_of_millions_need_no_setting(rescaled_model, kernels):
    path = rescaled_model("ffn_up.weight", "ffn_down.weight", 1e6)
    tokens = random_tokens(40)
    with llmdeploy.load(small_recipe(path, kernels, "f16")) as llm:
        assert kl_divergence(Reference(path).logits(tokens), llm.logits(tokens)) < 1e-5


@pytest.fixture(scope="module")
def overflowing_model(model_file, tmp_path_factory):
    """A model with experts, in which only one token's values are too large for any small cache."""
    source = model_file("tiny-qwen3moe", 2)
    stored = stored_tensors(source)
    embedding = stored["token_embd.weight"]
    embedding[:, 0] = 0
    embedding[BAD_TOKEN, 0] = 1
    values = stored["blk.0.attn_v.weight"]
    values[:, 0] = 1e9
    tensors = {"token_embd.weight": embedding, "blk.0.attn_v.weight": values}
    return rewrite(source, tmp_path_factory.mktemp("overflowing") / "m.gguf", tensors=tensors)


def harmless_tokens(count, seed):
    return [token % BAD_TOKEN for token in random_tokens(count, seed)]


def test_a_failure_harms_no_other_request_and_leaves_no_page(overflowing_model):
    prefix = harmless_tokens(140, 1)
    prompts = [prefix[:n] + harmless_tokens(9, n) for n in (1, 70, 140)]

    def answer(prompt):
        return "".join(llm.generate(prompt, max_tokens=3, temperature=0))

    def fail(prompt):
        with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
            answer(prompt)

    def num_cached_tokens(prompt):
        ended = queue.SimpleQueue()
        request = llm.make_request(
            llm.prompt_processor.encode_text(prompt), Options(max_tokens=1), ended.put
        )
        llm.engine.submit(request)
        assert ended.get(timeout=120).finish_reason
        return request.output.num_cached_tokens

    with llmdeploy.load(
        small_recipe(overflowing_model, "cpu", "f16", context=256, parallel=3)
    ) as llm:
        fail(prefix + [BAD_TOKEN] + prefix[:60])
        assert [num_cached_tokens(prefix), num_cached_tokens(prefix)] == [0, 139]
        alone = list(map(answer, prompts))
        with ThreadPoolExecutor(5) as clients:
            failures = clients.map(fail, [[BAD_TOKEN, *prefix], [*prefix, BAD_TOKEN]])
            assert list(clients.map(answer, prompts)) == alone
            assert len(list(failures)) == 2


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_http_clients_are_told_a_setting_that_works(overflowing_model, tmp_path, cache):
    (tmp_path / "r.yaml").write_text(
        f"model: {{source: {overflowing_model}}}\nquantization: {{kv_cache: {cache}}}\n"
        "serving: {context: 4, parallel: 1}\n"
    )
    with processes.server(tmp_path / "r.yaml") as process:
        client = openai.OpenAI(base_url=process.url, api_key="none", max_retries=0)
        complete = functools.partial(client.completions.create, model="r", max_tokens=1)
        if cache in ("bf16", "f32"):
            assert complete(prompt=[1, 2, BAD_TOKEN]).usage.completion_tokens == 1
            return
        with pytest.raises(openai.InternalServerError, match=f"{cache} KV cache.*{ADVICE}"):
            complete(prompt=[1, 2, BAD_TOKEN])
        with pytest.raises(openai.APIError, match=ADVICE):
            list(complete(prompt=[BAD_TOKEN, 2], stream=True))
        assert complete(prompt=[1, 2, 3]).usage.completion_tokens == 1


def test_the_same_setting_widens_the_vision_encoders_cache(model_file, tmp_path):
    model = model_file("tiny-qwen35")
    plain = projectors.write(tmp_path / "plain.gguf", projectors.TINY[QWEN], 256)
    stored = stored_tensors(plain)
    for name in ("weight", "bias"):
        stored[f"v.blk.0.attn_qkv.{name}"][-144:] *= 1e6
    stored["v.blk.0.attn_out.weight"] /= 1e6
    overflowing = rewrite(plain, tmp_path / "overflowing.gguf", tensors=stored)

    def answer(projector, cache):
        files = {"source": model, "projector": str(projector), "image_tokens": 16}
        with llmdeploy.load(
            small_recipe(model, "cpu", cache, context=128) | {"model": files}
        ) as llm:
            return "".join(llm.chat([user_message(noise(64, 64))], max_tokens=4, temperature=0))

    with pytest.raises(llmdeploy.LlmdeployError, match=ADVICE):
        answer(overflowing, "f16")
    assert answer(overflowing, "bf16") == answer(plain, "bf16")
