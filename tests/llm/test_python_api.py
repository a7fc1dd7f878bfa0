import asyncio
import json
import time

import numpy as np
import pytest

import llmdeploy
from llmdeploy.llm.options import Options
from llmdeploy.serve.app import create_app
from llmdeploy.text.prompt_processor import Prompt
from tests.kit.editing import rewrite


def wait_until_idle(llm):
    scheduler = llm.engine.scheduler
    deadline = time.monotonic() + 30
    while scheduler.running and time.monotonic() < deadline:
        time.sleep(0.01)
    assert scheduler.stats().num_pages_in_use == 0


def test_generate_and_chat(smollm2):
    assert list(smollm2.generate("One, two, three,", max_tokens=2, temperature=0)) == [" four", ","]
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    assert "Rome" in "".join(smollm2.chat(messages, temperature=0, max_tokens=20))


def test_a_plan_loads_and_a_closed_model_says_so(tiny_recipe):
    with llmdeploy.load(llmdeploy.plan(tiny_recipe)) as llm:
        assert llm.logits([1, 2, 3]).shape == (3, 384)
        assert len(list(llm.stream(Prompt([1] * 500), Options(ignore_eos=True)))) == 12
    with pytest.raises(llmdeploy.LlmdeployError, match="closed"):
        next(llm.generate("a"))


def test_an_abandoned_generator_frees_its_slot(smollm2):
    stream = smollm2.generate("Once", ignore_eos=True)
    next(stream)
    (sequence,) = smollm2.engine.scheduler.running
    stream.close()
    wait_until_idle(smollm2)
    assert sequence.num_computed_tokens < sequence.max_computed_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(smollm2, stream):
    body = json.dumps({"prompt": "Once", "ignore_eos": True, "stream": stream}).encode()
    messages = [{"type": "http.request", "body": body}]
    sequences = []

    async def receive():
        """Sends the request, and disconnects once it is running."""
        if messages:
            return messages.pop()
        while not smollm2.engine.scheduler.running:
            await asyncio.sleep(0.01)
        sequences.extend(smollm2.engine.scheduler.running)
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
    assert sequences[0].num_computed_tokens < sequences[0].max_computed_tokens


@pytest.mark.quick
def test_nan_logits_fail_their_request_and_no_other(tiny, tmp_path):
    embedding = np.ones((384, 256), np.float32)
    embedding[7] = np.nan
    path = rewrite(tiny, tmp_path / "nan.gguf", tensors={"token_embd.weight": embedding})
    recipe = {"model": {"source": path}, "serving": {"context": 64, "parallel": 1}}
    with llmdeploy.load(recipe) as llm:
        with pytest.raises(llmdeploy.LlmdeployError, match="NaN"):
            list(llm.generate([1, 2, 3, 7]))
        assert np.isfinite(llm.logits([1, 2])).all()
