"""Fixtures for the tests of the server."""

import pytest

from tests.kit.editing import rewrite
from tests.kit.processes import server, settings

# This template shows all that reaches it, and opens the reasoning when it is asked to.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }} {{ m.reasoning_content }}|"
    "{{ m.content }}<|im_end|>{% endfor %}{{ reasoning_effort }} {{ verbosity }}"
    "{% if add_generation_prompt %}<|im_start|>assistant"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="package")
def tiny_server(tiny, tmp_path_factory):
    """A server process with the tiny model and the template above."""
    folder = tmp_path_factory.mktemp("reasoning-model")
    rewrite(tiny, folder / "m.gguf", {"tokenizer.chat_template": TEMPLATE})
    (folder / "m.yaml").write_text("model: {source: m.gguf}\nserving: {context: 2k, parallel: 2}\n")
    with server(folder / "m.yaml", *settings("serving.speculative.type=ngram")) as process:
        yield process
