"""Converting a tokenizer.json to a GGUF vocabulary."""

import json

import pytest
from gguf import GGUFWriter

from llmdeploy import InputError
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.quantize.hub_vocabulary import add_vocabulary

pytestmark = pytest.mark.quick


def test_a_normalizer_is_refused_instead_of_dropped(tmp_path):
    tokenizer = {"model": {"type": "BPE"}, "normalizer": {"type": "Lowercase"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="normalizer Lowercase"):
        add_vocabulary(GGUFWriter(None, "llama"), LocalFolder(tmp_path), 2)
