"""Converting a tokenizer.json to a GGUF vocabulary, against the tokenizer that it describes."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from gguf import GGUFWriter
from huggingface_hub import snapshot_download

from llmdeploy import InputError
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.quantize.hub_vocabulary import add_vocabulary
from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of
from tests.text.samples import FRAGMENTS

# Normalizers change or drop these.
UNUSUAL = ["İ", "ΣΑΣ", "\u200b", "\0", "\ufffd", "ﬁ", "Ａｂ", "हिन्दी", "\u3000", "##", "a" * 120]


def converted(folder, vocab_size, tmp_path):
    writer = GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    add_vocabulary(writer, LocalFolder(folder), vocab_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Tokenizer(header_of(tmp_path / "vocabulary.gguf"))


def short_texts(count):
    rng = random.Random(0)
    fragments = [*FRAGMENTS, *UNUSUAL, "[SEP]", "</s>"]
    return ["".join(rng.choices(fragments, k=rng.randrange(1, 14))) for _ in range(count)]


@pytest.mark.parametrize(
    "repository",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "google-bert/bert-base-cased",
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_inputs_and_pairs_are_those_of_the_makers_tokenizer(repository, tmp_path):
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    folder = Path(snapshot_download(repository, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = converted(folder, config["vocab_size"], tmp_path)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    texts = short_texts(300)
    for i, (query, document) in enumerate(zip(texts, texts[1:], strict=False)):
        max_tokens = None if i % 3 == 0 else 6 + i % 20
        truncation = max_tokens and tokenizers.Truncation(max_length=max_tokens)
        single = original.encode(query, padding=None, truncation=truncation)
        assert tokenizer.encode_input(query, max_tokens) == single.ids, query
        pair = original.encode((query, document), padding=None, truncation=truncation)
        ids, second_type_start = tokenizer.encode_pair(query, document, max_tokens)
        assert ids == pair.ids, (query, document)
        has_types = config.get("type_vocab_size") == 2
        assert second_type_start == (pair.type_ids.count(0) if has_types else len(ids))


@pytest.mark.quick
@pytest.mark.parametrize("turn_marker", ["<start_of_turn>", "<|turn>"], ids=["gemma3", "gemma4"])
def test_gemmas_runs_of_spaces_are_one_token(turn_marker, tmp_path):
    texts = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "▁", "▁▁", "▁a", turn_marker]
    ids = {text: token for token, text in enumerate(texts)}
    # Gemma 3 lists its runs of spaces as added tokens. 1B has no row for the image token.
    added = [(ids[turn_marker], turn_marker, True), (len(texts), "<image_soft_token>", True)]
    if turn_marker == "<start_of_turn>":
        added.append((ids["▁▁"], "▁▁", False))
    description = {
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": ["▁ ▁", "▁ a"]},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "added_tokens": [
            {"id": token, "content": text, "special": special} for token, text, special in added
        ],
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    tokenizer = converted(tmp_path, len(texts), tmp_path)
    encoded = tokenizer.encode(f"{turn_marker}a a  a!")
    assert [texts[token] for token in encoded] == [turn_marker, "a", "▁a", "▁▁", "a", "<0x21>"]
    assert tokenizer.decode(encoded) == "a a  a!"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ({"model": {"type": "BPE"}, "normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
        ({"model": {"type": "WordLevel"}}, "only BPE"),
        ({"model": {"continuing_subword_prefix": "##", "vocab": {"a": 0}}}, "finding words"),
        ({"model": {"unk_id": 0, "vocab": [["a", 0]]}}, "mark its inputs"),
    ],
)
def test_what_gguf_cannot_say_is_refused_instead_of_dropped(tokenizer, message, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=message):
        add_vocabulary(GGUFWriter(None, "llama"), LocalFolder(tmp_path), 2)
