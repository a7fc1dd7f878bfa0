"""Requests with images, beside the prefix cache and other requests."""

import pytest

import llmdeploy
from llmdeploy.llm.options import Options
from llmdeploy.serve.protocols.anthropic import MessagesRequest
from llmdeploy.text.prompt_processor import Prompt
from tests.kit.images import LANGUAGE_MODELS, data_url, noise, user_message
from tests.kit.processes import until
from tests.runner.image_requests import encode_chat, generate_logprobs, load_with_projector


@pytest.fixture(scope="module", params=LANGUAGE_MODELS)
def llm(request, model_file, projector_file):
    kind = request.param
    with load_with_projector(model_file(LANGUAGE_MODELS[kind]), projector_file(kind)) as loaded:
        yield loaded


def test_the_prefix_cache_tells_images_apart_and_memory_is_as_planned(llm):
    def ask_about(image):
        # A cache hit ends at a whole page, so the text must reach past the image's last page.
        question = "Tell me all that you can see in it. " * 3
        return generate_logprobs(llm, [user_message("Look:", image, question)])

    image = noise(300, 200, seed=1)
    _, first_logprobs = ask_about(image)

    repeated, repeated_logprobs = ask_about(image)
    assert repeated.output.num_cached_tokens >= repeated.images[0].end
    for token, logprob in list(first_logprobs[0].items())[:50]:
        assert abs(repeated_logprobs[0][token] - logprob) < 1e-3

    other, other_logprobs = ask_about(noise(300, 200, seed=2))
    assert other.output.num_cached_tokens <= other.images[0].start
    assert other_logprobs != first_logprobs

    allocated = llm.memory()["host"]
    assert allocated["weights"] == llm.plan.memory["host"].weights
    assert allocated["cache"] == llm.plan.memory["host"].cache


def test_other_requests_keep_decoding_while_an_image_is_encoded(llm, monkeypatch):
    events = []
    encoder = llm.engine.image_queue.encoder
    run_encoder_step = encoder._run

    def recording_run(*arguments):
        events.append("encoder step")
        return run_encoder_step(*arguments)

    monkeypatch.setattr(encoder, "_run", recording_run)
    text_request = llm.make_request(
        Prompt([1]), Options(max_tokens=1000, ignore_eos=True), lambda _: events.append("token")
    )
    image_prompt = encode_chat(llm, [user_message(noise(900, 900, seed=3))])
    image_request = llm.make_request(
        image_prompt, Options(max_tokens=1), lambda _: events.append("image answered")
    )
    llm.engine.submit(text_request)
    llm.engine.submit(image_request)
    until(lambda: "image answered" in events)
    text_request.cancel()

    tokens_meanwhile = events[: events.index("image answered")].count("token")
    assert tokens_meanwhile >= events.count("encoder step") / 3 > 3


def test_an_anthropic_image_block_gives_the_same_prompt_as_an_image_url(llm):
    image = noise(200, 100)
    data = data_url(image).partition(",")[2]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    request = MessagesRequest.model_validate({"messages": [{"role": "user", "content": [block]}]})
    (prompt,) = request.prompts(llm)
    assert prompt.images
    assert prompt.ids == encode_chat(llm, [user_message(image)]).ids


def test_a_model_without_a_projector_refuses_images(smollm2):
    with pytest.raises(llmdeploy.InputError, match="takes no images"):
        smollm2.chat([user_message(noise(64, 64))])
