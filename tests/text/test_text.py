import random
import subprocess
from dataclasses import replace

import pytest
from gguf.vocab import bytes_to_unicode
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.text import worker
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS
from llmdeploy.text.reader import Reader
from llmdeploy.text.reply import Reply
from llmdeploy.text.template import ChatTemplate
from llmdeploy.text.tokenizer import Tokenizer
from tests.kit.editing import header_of, rewrite

FRAGMENTS = (  # noqa: SIM905
    "the| | |  |   |\n|\n\n|\r\n|\t|Hello|world|HTTPServer|it's|WE'LL|1|23|4567|3.14|...|?!|(x)|/|"
    "é|Straße|日本語|привет|🦙|e\u0301|\u00a0|½|_|<b>|$+^|한글|ひらがな|，。|١٢٣|.get|camelCase"
).split("|")


def generated_text(seed, without=()):
    fragments = [fragment for fragment in FRAGMENTS if fragment not in without]
    return "".join(random.Random(seed).choices(fragments, k=1500))


def llama_cpp_ids(program, model, text, folder):
    (folder / "text").write_bytes(text.encode())
    command = [
        program,
        "-m",
        model,
        "-f",
        folder / "text",
        "--ids",
        "--no-bos",
        "--no-escape",
        "--log-disable",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(word) for word in printed.strip()[1:-1].split(",")]


@pytest.fixture(scope="module")
def toy(tiny):
    return Tokenizer(header_of(tiny))


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "deepseek-llm"])
def test_published_vocabularies_give_their_expected_ids(public_data, name):
    path = public_data / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(header_of(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(
        texts[:-1], path.with_suffix(".gguf.out").read_text().splitlines(), strict=True
    ):
        assert tokenizer.encode(text) == list(map(int, ids.split())), text


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_generated_text_agrees_with_llama_cpp(public_data, llama_cpp, name, tmp_path):
    path, text = public_data / "vocab" / f"ggml-vocab-{name}.gguf", generated_text(0)
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, tmp_path)
    assert Tokenizer(header_of(path)).encode(text) == expected


def pairing_vocabulary(symbols, text):
    """Joins every two neighbours of a text, so that each cut between words changes the ids."""
    pairs = list(dict.fromkeys(zip(text, text[1:], strict=False)))
    tokens = [*symbols, *dict.fromkeys(a + b for a, b in pairs)]
    merges = [f"{a} {b}" for a, b in pairs]
    return {"tokens": tokens, "merges": merges, "token_type": [1] * len(tokens)}


def assert_agrees(llama_cpp, tiny, folder, text, **tokenizer):
    settings = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    size = {"llama.vocab_size": len(tokenizer["tokens"])}
    path = rewrite(tiny, folder / "vocabulary.gguf", settings | size)
    expected = llama_cpp_ids(llama_cpp("llama-tokenize"), path, text, folder)
    assert Tokenizer(header_of(path)).encode(text) == expected


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_pre_tokenizer_agrees_with_llama_cpp(tiny, llama_cpp, name, tmp_path):
    # llama.cpp departs from these models' own patterns at combining marks and Kimi's capitals.
    capitals = [f for f in FRAGMENTS if f != f.lower() and name == "kimi-k2"]
    marks = ["e\u0301"] * (name in ("gpt-4o", "tekken", "kimi-k2"))
    symbols, text = bytes_to_unicode(), generated_text(2, without=capitals + marks)
    vocabulary = pairing_vocabulary(symbols.values(), [symbols[byte] for byte in text.encode()])
    assert_agrees(llama_cpp, tiny, tmp_path, text, pre=name, **vocabulary)


def test_gemma_4s_tokenizer_agrees_with_llama_cpp(tiny, llama_cpp, tmp_path):
    text = generated_text(3)
    known = text.replace(" ", "▁").replace("🦙", "")
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(known)), "\n\n\n"]
    vocabulary = pairing_vocabulary(symbols, known)
    vocabulary["token_type"][:256] = [6] * 256
    assert_agrees(llama_cpp, tiny, tmp_path, text, model="gemma4", **vocabulary)


@pytest.mark.parametrize(
    ("spellings", "ends"),
    [
        ("<|eot_id|> <|eom_id|> <|start_header_id|>", 2),
        ("<|return|> <|call|> <|end|> <|channel|>", 2),
        ("<turn|> <|tool_response> <eos> </s> <|turn>", 3),
        ("<｜end▁of▁sentence｜> [EOS] <｜User｜>", 2),
    ],
)
def test_every_end_of_turn_token_stops(tiny, spellings, ends):
    header, added = header_of(tiny), [spelling.encode() for spelling in spellings.split()]
    tokens, types = (header.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    more = {
        "tokenizer.ggml.tokens": tokens + added,
        "tokenizer.ggml.token_type": [*types, *[3] * len(added)],
    }
    tokenizer = Tokenizer(replace(header, metadata=header.metadata | more))
    assert {i - len(tokens) for i in tokenizer.turn_ends if i >= len(tokens)} == set(range(ends))


def test_smollm2_agrees_with_its_own_tokenizer_json(smollm2):
    import tokenizers

    original = tokenizers.Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").compile()
    text = generated_text(1) + "<|im_end|> x"
    assert smollm2.tokenize(text) == original.encode(text).ids


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufdd0")))
def test_any_text_survives_a_round_trip(toy, text):
    assert b"".join(map(toy.token_bytes, toy.encode(text))).decode() == text


def test_exactly_one_bos(toy):
    assert toy.encode("a") == [97]
    assert toy.encode_prompt("a") == toy.encode_prompt("<|begin_of_text|>a") == [toy.bos, 97]


def test_an_unknown_pre_tokenizer_is_refused(tiny):
    header = header_of(tiny)
    with pytest.raises(InputError, match="pre-tokenizer 'novel'"):
        Tokenizer(replace(header, metadata=header.metadata | {"tokenizer.ggml.pre": "novel"}))


@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<|im_start|>", "\ufdd0", "a", "{{ 1 }}"])
    )
)
def test_a_message_cannot_spell_a_control_token(toy, parts):
    content = "".join(parts)
    ids = toy.encode(ChatTemplate(toy).render([{"role": "user", "content": content}], [], {}))
    assert ids.count(toy.eos) == 1
    text = b"".join(map(toy.token_bytes, ids)).decode()
    assert text == "user\n" + content.replace("\ufdd0", "") + "\nassistant\n"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.extend(messages) }}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a'.ljust(10**9) | length }}",
        "{{ '{:1000000000}'.format(1) | length }}",
        "{{ 'a' | center(10**9) | length }}",
        "{{ ('a' * 40000).replace('a', 'b' * 40000) | length }}",
        "{% set n = namespace(s='a') %}{% for _ in range(31) %}{% set n.s = n.s ~ n.s %}"
        "{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ raise_exception('no') }}",
        "{% if %}",
    ],
)
def test_a_bad_template_is_an_input_error(toy, source, monkeypatch):
    monkeypatch.setattr(worker, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(toy, "template", source)
    with pytest.raises(InputError, match="template failed"):
        ChatTemplate(toy).render([{"role": "user", "content": "hi"}], [], {})


@given(st.text("abé🦙", min_size=1), st.lists(st.text("abé🦙", min_size=1, max_size=3), max_size=3))
def test_a_reply_is_the_text_before_the_first_stop_string_to_end(toy, text, stops):
    data = text.encode()  # ids below 256 are bytes, so every character is split
    reply, pieces = Reply(toy, Reader(), len(data), stops, ignore_eos=False), []
    for byte in data:
        pieces.append(reply.add(byte))
        if pieces[-1].finish:
            break
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    assert "".join(piece.text for piece in pieces) == (text[: min(found)[1]] if found else text)
    assert pieces[-1].finish == ("stop" if found else "length")


def test_invalid_utf8_is_replaced_and_the_end_token_stops(toy):
    reply = Reply(toy, Reader(), 9, (), ignore_eos=False)
    pieces = [reply.add(token) for token in (0xFF, 97, 0xC3, toy.eos)]
    assert ("".join(p.text for p in pieces), pieces[-1].finish) == ("\ufffda\ufffd", "stop")
