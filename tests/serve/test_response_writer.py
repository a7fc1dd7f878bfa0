"""Encoding JSON that holds lazy lists and raw text."""

import json

import pytest

from llmdeploy.serve.response_writer import LazyList, RawJson, encode_json


@pytest.mark.quick
def test_lazy_parts_are_written_as_plain_json():
    lazy = LazyList(lambda: ({"n": RawJson(str(i)), "none": LazyList(list)} for i in range(2)))
    plain = [{"n": 0, "none": []}, {"n": 1, "none": []}]
    assert json.loads("".join(encode_json({"é": [1, lazy], "b": lazy}))) == {
        "é": [1, plain],
        "b": plain,
    }
