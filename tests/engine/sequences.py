"""Builds sequences for tests that drive a part of the engine without a model."""

from llmdeploy.engine.request import Request
from llmdeploy.engine.sequence import SequenceState
from llmdeploy.spec.recipe import Sampling


def make_sequence(prompt, max_tokens=3, **request_fields):
    defaults = {"sampling": Sampling(), "on_token": lambda _: True, "on_error": lambda _: None}
    return SequenceState(Request(prompt=prompt, max_tokens=max_tokens, **defaults | request_fields))
