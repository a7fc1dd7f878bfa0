import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf
from tests.kit.editing import rewrite


def plan(source, **quantization):
    return llmdeploy.plan({"model": {"source": source}, "quantization": quantization})


def test_our_header_reader_agrees_with_the_gguf_package(model_file):
    path = model_file("tiny-gpt-oss")
    ours, theirs = read_gguf(LocalFolder(path.parent), path.name), gguf.GGUFReader(path)
    assert {n: (i.shape[::-1], i.type, i.offset, i.nbytes) for n, i in ours.tensors.items()} == {
        t.name: (tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes)
        for t in theirs.tensors
    }
    for key, value in ours.metadata.items():
        value = [item.decode() for item in value] if isinstance(value, list) else value
        assert np.array_equal(value, theirs.fields[key].contents()), key


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:3000], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "does not start with 'GGUF'"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "tensors, and the limit is"),
    ],
)
def test_a_damaged_file_is_named(tiny, tmp_path, damage, message):
    (path := tmp_path / "bad.gguf").write_bytes(damage(tiny.read_bytes()))
    with pytest.raises(InputError, match=f"bad.gguf.*{message}"):
        plan(path)


def test_a_fuzzed_header_plans_or_is_refused(tiny, tmp_path):
    path, rng = Path(shutil.copy(tiny, tmp_path)), random.Random(0)
    size, refused = gguf.GGUFReader(tiny).data_offset, 0
    original = tiny.read_bytes()[:size]
    for _ in range(400):
        data = bytearray(original)
        at = rng.choice([rng.randrange(900), size - 1 - rng.randrange(2000)])
        data[at] = rng.choice([0, 1, 8, 9, 127, 255, rng.randrange(256)])
        with path.open("r+b") as file:
            file.write(data)
        try:
            plan(path)
        except InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"settings": {"llama.attention.sliding_window": 64}},
            "setting attention.sliding_window is not",
        ),
        ({"settings": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"settings": {"llama.feed_forward_length": 512}}, "blk.0.ffn_gate.weight has the shape"),
        ({"settings": {"general.architecture": "mamba"}}, "architecture 'mamba' is not supported"),
        (
            {"tensors": {"blk.0.attn_q_norm.weight": np.ones(64, np.float32)}},
            "attn_q_norm.weight is not",
        ),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "blk.1.ffn_up.weight is missing"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tiny, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        plan(rewrite(tiny, tmp_path / "odd.gguf", **change))


def test_any_shard_names_the_whole_model(tiny, tmp_path):
    rewrite(tiny, tmp_path / "m.gguf", split_max_tensors=12)
    shards = sorted(tmp_path.glob("*.gguf"))
    assert len(shards) == 3
    assert plan(shards[1]).tensors == plan(tmp_path).tensors == plan(tiny).tensors
    shards[2].unlink()
    with pytest.raises(InputError, match=shards[2].name):
        plan(shards[0])
