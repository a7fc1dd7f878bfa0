import asyncio
import json
import time

import numpy as np
import pytest

import llmdeploy
from llmdeploy.llm.options import Options
from llmdeploy.serve.app import create_app
from llmdeploy.text.prompting import Prompt
from tests.kit.editing import rewrite


def wait_until_idle(llm):
    deadline = time.monotonic() + 30
    while llm.engine.scheduler.running and time.monotonic() < deadline:
        time.sleep(0.01)
    assert llm.engine.scheduler.pages.available == llm.plan.capacity.pool_pages


def test_generate_and_chat(smollm2):
    assert list(smollm2.generate("One, two, three,", max_tokens=2, temperature=0)) == [" four", ","]
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    assert "Rome" in "".join(smollm2.chat(messages, temperature=0, max_tokens=20))


def test_a_plan_loads_and_a_closed_model_says_so(tiny_recipe):
    with llmdeploy.load(llmdeploy.plan(tiny_recipe)) as llm:
        assert llm.logits([1, 2, 3]).shape == (3, 384)
        assert len(list(llm.pieces(Prompt([1] * 500), Options(ignore_eos=True)))) == 12
    with pytest.raises(llmdeploy.LlmdeployError, match="closed"):
        next(llm.generate("a"))


def test_an_abandoned_generator_frees_its_place(smollm2):
    pieces = smollm2.generate("Once", ignore_eos=True)
    next(pieces)
    (request,) = smollm2.engine.scheduler.running
    pieces.close()
    wait_until_idle(smollm2)
    assert request.scheduled < request.positions


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(smollm2, stream):
    body = json.dumps({"prompt": "Once", "ignore_eos": True, "stream": stream}).encode()
    messages, seen = [{"type": "http.request", "body": body}], []

    async def receive():
        if messages:
            return messages.pop()
        while not smollm2.engine.scheduler.running:
            await asyncio.sleep(0.01)
        seen.extend(smollm2.engine.scheduler.running)
        return {"type": "http.disconnect"}

    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/completions",
        "query_string": b"",
        "root_path": "",
        "headers": [(b"host", b"localhost")],
    }
    asyncio.run(create_app(smollm2, None)(scope, receive, lambda message: asyncio.sleep(0)))
    wait_until_idle(smollm2)
    assert seen[0].scheduled < seen[0].positions


def test_nan_logits_fail_their_request_and_no_other(tiny, tmp_path):
    embedding = np.ones((384, 256), np.float32)
    embedding[7] = np.nan
    path = rewrite(tiny, tmp_path / "nan.gguf", tensors={"token_embd.weight": embedding})
    with llmdeploy.load(
        {"model": {"source": path}, "serving": {"context": 64, "parallel": 1}}
    ) as llm:
        with pytest.raises(llmdeploy.LlmdeployError, match="NaN"):
            list(llm.generate([1, 2, 3, 7]))
        assert np.isfinite(llm.logits([1, 2])).all()
