"""Reading GGUF headers, also damaged and unsupported ones."""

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


def plan(source):
    return llmdeploy.plan({"model": {"source": source}})


@pytest.mark.quick
def test_our_header_reader_agrees_with_the_gguf_package(model_file):
    path = model_file("tiny-gpt-oss")
    ours = read_gguf(LocalFolder(path.parent), path.name)
    theirs = gguf.GGUFReader(path)
    our_tensors = {
        name: (info.shape[::-1], info.type, info.offset, info.nbytes)
        for name, info in ours.tensors.items()
    }
    their_tensors = {
        info.name: (tuple(info.shape), info.tensor_type.name, info.data_offset, info.n_bytes)
        for info in theirs.tensors
    }
    assert our_tensors == their_tensors
    for key, value in ours.metadata.items():
        if isinstance(value, list):
            value = [item.decode() for item in value]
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
@pytest.mark.quick
def test_a_damaged_file_is_named(tiny, tmp_path, damage, message):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny.read_bytes()))
    with pytest.raises(InputError, match=f"bad.gguf.*{message}"):
        plan(path)


def test_a_fuzzed_header_plans_or_is_refused(tiny, tmp_path):
    path = Path(shutil.copy(tiny, tmp_path))
    rng = random.Random(0)
    header_size = gguf.GGUFReader(tiny).data_offset
    original = tiny.read_bytes()[:header_size]
    num_refused = 0
    for _ in range(400):
        data = bytearray(original)
        # The vocabulary fills the middle of the header, so the damage goes near one of its ends.
        offset = rng.choice([rng.randrange(900), header_size - 1 - rng.randrange(2000)])
        data[offset] = rng.choice([0, 1, 8, 9, 127, 255, rng.randrange(256)])
        with path.open("r+b") as file:
            file.write(data)
        try:
            plan(path)
        except InputError as error:
            assert path.name in str(error)
            num_refused += 1
    assert num_refused > 200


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


@pytest.mark.quick
def test_any_shard_names_the_whole_model(tiny, tmp_path):
    rewrite(tiny, tmp_path / "m.gguf", split_max_tensors=12)
    shards = sorted(tmp_path.glob("*.gguf"))
    assert len(shards) == 3
    assert plan(shards[1]).tensors == plan(tmp_path).tensors == plan(tiny).tensors
    shards[2].unlink()
    with pytest.raises(InputError, match=shards[2].name):
        plan(shards[0])
