"""Loads a tiny model with a projector, and sends it requests with images."""

import threading

import llmdeploy
from llmdeploy.llm.messages import parse_chat
from llmdeploy.llm.options import Options
from tests.kit.logits import recipe


def load_with_projector(model, projector):
    keys = recipe(model, "cpu", parallel=2)
    keys["model"] |= {"projector": projector, "image_tokens": 280}
    return llmdeploy.load(keys)


def encode_chat(llm, messages):
    return llm.prompt_processor.encode_chat(parse_chat(messages))


def generate_logprobs(llm, messages):
    """Generates three tokens. Returns the request, and the top logprobs by id at each step."""
    deltas = []
    done = threading.Event()

    def on_delta(delta):
        deltas.append(delta)
        if isinstance(delta, Exception) or delta.finish_reason:
            done.set()

    options = Options(max_tokens=3, temperature=0, logprobs=100, ignore_eos=True)
    request = llm.make_request(encode_chat(llm, messages), options, on_delta)
    llm.engine.submit(request)
    assert done.wait(120)
    return request, [dict(delta.logprobs.top) for delta in deltas]
