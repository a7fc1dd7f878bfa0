"""Embeddings and reranking with trained models from the hub, through each interface."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import llmdeploy
from llmdeploy.errors import InputError
from tests.kit.processes import raw, run, server

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891 km².",
    "",
    "Ça coûte 5 €, 東京 [SEP] naïve",
    "A cat sat on the mat, and " * 30,
]
TOO_LONG = "word " * 600
SENTENCE_TRANSFORMERS = """
import json, sys, sentence_transformers as library
*embedders, reranker, query, texts = json.load(sys.stdin)
results = {
    name: library.SentenceTransformer(name).encode(texts, normalize_embeddings=True).tolist()
    for name in embedders
}
scores = library.CrossEncoder(reranker).predict([(query, text) for text in texts])
print(json.dumps(results | {reranker: scores.tolist()}))
"""


def recipe_file(folder, name):
    path = folder / "model.yaml"
    path.write_text(f"model: {{source: 'hf://{name}'}}")
    return path


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with server(recipe_file(tmp_path_factory.mktemp("embedder"), MINI_LM)) as process:
        yield process


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with server(recipe_file(tmp_path_factory.mktemp("reranker"), MS_MARCO)) as process:
        yield process


@pytest.fixture(scope="module")
def expected():
    """What sentence-transformers gives for TEXTS and TOO_LONG, which it truncates."""
    python = os.environ.get("MAKERS_PYTHON") or pytest.skip("no MAKERS_PYTHON")
    inputs = json.dumps([MINI_LM, E5, MS_MARCO, QUERY, [*TEXTS, TOO_LONG]])
    variables = os.environ | {"HF_HUB_ETAG_TIMEOUT": "60"}
    command = [python, "-c", SENTENCE_TRANSFORMERS]
    return json.loads(subprocess.check_output(command, input=inputs.encode(), env=variables))


def embed(process, texts, **options):
    client = openai.OpenAI(base_url=process.url, api_key="none", max_retries=0)
    response = client.embeddings.create(model="any", input=texts, **options)
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data])


def test_embeddings_are_sentence_transformers(embedder, expected):
    vectors = embed(embedder, [*TEXTS, TOO_LONG], extra_body={"truncate": True})
    assert (vectors * expected[MINI_LM]).sum(1).min() > 0.9999


def test_python_gives_sentence_transformers_embeddings(expected):
    with llmdeploy.load({"model": {"source": f"hf://{E5}"}}) as llm:
        vectors = llm.embed([*TEXTS, TOO_LONG], truncate=True)
        assert vectors.dtype == np.float32
        assert (vectors * expected[E5]).sum(1).min() > 0.9999
        assert llm.embed([]).shape == (0, 384)
        assert llm.embed("one text").shape == (1, 384)
        with pytest.raises(InputError, match="is an embedding model"):
            llm.chat([{"role": "user", "content": "Hi"}])
        for pool, actual in llm.memory().items():
            planned = llm.plan.memory[pool]
            assert (actual["weights"], actual["cache"]) == (planned.weights, planned.cache)
            assert actual["scratch"] <= planned.scratch


def test_scores_are_sentence_transformers(reranker, expected):
    body = {"query": QUERY, "documents": [*TEXTS, TOO_LONG], "truncate": True}
    _, response = raw(reranker, "POST", "/v1/rerank", body)
    scores = {result["index"]: result["relevance_score"] for result in response["results"]}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    np.testing.assert_allclose([scores[i] for i in range(6)], expected[MS_MARCO], atol=0.01)


def test_every_form_gives_the_same_vectors(embedder):
    vectors = embed(embedder, TEXTS)  # the client asks for base64
    np.testing.assert_allclose(embed(embedder, TEXTS, encoding_format="float"), vectors, atol=1e-6)
    short = embed(embedder, TEXTS, dimensions=32)
    lengths = np.linalg.norm(vectors[:, :32], axis=1, keepdims=True)
    np.testing.assert_allclose(short, vectors[:, :32] / lengths, atol=1e-5)

    _, tokens = raw(embedder, "POST", "/tokenize", {"content": TEXTS[0], "add_special": True})
    np.testing.assert_allclose(embed(embedder, tokens["tokens"]), vectors[:1], atol=1e-3)
    _, (item,) = raw(embedder, "POST", "/embedding", {"content": TEXTS[0]})
    np.testing.assert_allclose(item["embedding"], vectors[:1], atol=1e-3)


def test_a_text_does_not_depend_on_what_shares_its_step(embedder):
    rng = np.random.default_rng(0)
    words = " ".join(TEXTS).split()
    texts = [" ".join(rng.choice(words, rng.integers(1, 90))) for _ in range(150)]
    together = embed(embedder, texts)
    with ThreadPoolExecutor(8) as pool:
        apart = np.vstack(list(pool.map(lambda text: embed(embedder, text), texts[:24])))
    np.testing.assert_allclose(apart, together[:24], atol=1e-3)


def test_reranking_has_jinas_form_and_teis(reranker):
    documents = [{"text": text} for text in TEXTS]
    body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    _, response = raw(reranker, "POST", "/v1/rerank", body)
    assert [result["document"]["text"] for result in response["results"]] == [TEXTS[1], TEXTS[0]]
    assert response["usage"]["total_tokens"] > 250
    _, results = raw(reranker, "POST", "/rerank", {"query": QUERY, "texts": TEXTS})
    assert results[0] == {"index": 1, "score": response["results"][0]["relevance_score"]}


@pytest.mark.parametrize(
    ("model", "path", "body", "message"),
    [
        ("embedder", "/v1/embeddings", {"input": ["a", TOO_LONG]}, "text 1 has 602 tokens"),
        ("embedder", "/v1/embeddings", {"input": []}, "input"),
        ("embedder", "/v1/embeddings", {"input": [[1 << 20]]}, "token ids must be"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 385}, "from 1 to 384"),
        ("embedder", "/v1/embeddings", {"input": "a", "pooling": "cls"}, "pooling is not"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "no classifier"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "is an embedding model"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": [TOO_LONG]}, "truncate"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": []}, "not empty"),
        ("reranker", "/v1/rerank", {"query": "a" * 9000, "texts": ["b"] * 2000}, "query's length"),
        ("embedder", "/v1/embeddings", {"input": "a" * 3_000_000, "truncate": True}, "bytes"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "is a reranker"),
        ("running", "/v1/embeddings", {"input": "a"}, "generates text"),
    ],
)
def test_refusals_name_the_cause(request, model, path, body, message):
    status, response = raw(request.getfixturevalue(model), "POST", path, body)
    assert status == 400
    assert message in response["error"]["message"]


def test_batch_mode_embeds(embedder, tmp_path):
    lines = [{"url": "/v1/embeddings", "body": {"input": TEXTS[:2]}}, {"input": TEXTS[3]}]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    result = run(
        "apply", recipe_file(tmp_path, MINI_LM), "--set", "serving.mode=batch", stdin=stdin
    )
    bodies = [json.loads(line)["response"]["body"] for line in result.stdout.splitlines()]
    vectors = [item["embedding"] for body in bodies for item in body["data"]]
    np.testing.assert_allclose(vectors, embed(embedder, [*TEXTS[:2], TEXTS[3]]), atol=1e-3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serving.mode=chat", "cannot generate text"),
        ("serving.context=1k", "only 512 positions"),
        ("model.pooling=rank", "cannot rerank"),
    ],
)
def test_plan_refuses_what_an_embedding_model_cannot_do(setting, message):
    with pytest.raises(InputError, match=message):
        llmdeploy.plan({"model": {"source": f"hf://{MINI_LM}"}}, [setting])
