import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint import convert
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.gguf_header import read_gguf
from tests.kit.editing import rewrite


def plan(source, **quantization):
    return llmdeploy.plan({"model": {"source": source}, "quantization": quantization})


def converted(made):
    folder, header = convert.runnable(made.source, {n: t.type for n, t in made.tensors.items()}, 2)
    return folder.fetch(next(iter(header.tensors.values())).file)


@pytest.fixture(scope="module")
def hub_folder(smollm2):
    wanted = ["*.json", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))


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
        data, at = (
            bytearray(original),
            rng.choice([rng.randrange(900), size - 1 - rng.randrange(2000)]),
        )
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


def test_quantizing_follows_the_recipe_and_is_cached(tiny):
    made = plan(tiny, weights="q4_0", overrides=[{"match": "blk.*.attn_v.weight", "type": "f16"}])
    path = converted(made)
    original = {t.name: t.data for t in gguf.GGUFReader(tiny).tensors}
    for tensor in gguf.GGUFReader(path).tensors:
        kind = (
            "F16"
            if "attn_v" in tensor.name
            else "Q8_0"
            if tensor.name == "output.weight"
            else "Q4_0"
        )
        assert tensor.tensor_type.name == (kind if len(tensor.shape) == 2 else "F32")
        np.testing.assert_array_equal(
            tensor.data, gguf.quantize(original[tensor.name], tensor.tensor_type)
        )
    written = path.stat().st_mtime_ns
    assert converted(made).stat().st_mtime_ns == written
    assert not plan(path, weights="Q4_0").source.convert
    with pytest.raises(InputError, match="already quantized"):
        plan(path, weights="Q8_0")
    with pytest.raises(InputError, match="cannot quantize to Q4_K_M"):
        plan(tiny, weights="Q4_K_M")


def test_a_failed_conversion_leaves_no_model_behind(tiny, tmp_path):
    broken = {"blk.2.ffn_up.weight": np.full((768, 256), np.nan, np.float32)}
    with pytest.raises(InputError, match="blk.2.ffn_up.weight holds NaN"):
        converted(plan(rewrite(tiny, tmp_path / "nan.gguf", tensors=broken), weights="Q8_0"))
    assert [p.suffix for p in Path(os.environ["LLMDEPLOY_CACHE"]).glob("models/nan*")] == [".lock"]


def test_a_safetensors_folder_runs_here_and_in_llama_cpp(hub_folder, request):
    recipe = {
        "model": {"source": hub_folder},
        "quantization": {"weights": "Q4_0"},
        "serving": {"context": 64, "parallel": 1},
    }
    with llmdeploy.load(recipe) as llm:
        assert (
            "".join(llm.generate("One, two, three,", max_tokens=4, temperature=0)) == " four, five,"
        )
    program = request.getfixturevalue("llama_cpp")("llama-completion")
    command = [
        program,
        "-m",
        converted(llm.plan),
        "-p",
        "One, two, three,",
        "-n",
        "4",
        "--temp",
        "0",
        "-no-cnv",
    ]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    )
    assert printed.stdout.strip() == "One, two, three, four, five,"


def test_llama3_rope_scaling_becomes_divisors(hub_folder, tmp_path, tiny):
    from llmdeploy.checkpoint.safetensors_header import read_config

    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
    config = json.loads((hub_folder / "config.json").read_text()) | {
        "rope_theta": 1e4,
        "rope_scaling": scaling,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (expected,) = (t.data for t in gguf.GGUFReader(tiny).tensors if t.name == "rope_freqs.weight")
    np.testing.assert_allclose(
        read_config(LocalFolder(tmp_path)).rope_divisors(), expected, rtol=1e-6
    )


def test_planning_from_the_hub_downloads_no_weights(tmp_path):
    from tests.kit.processes import run

    done = run("plan", "smollm2-135m", "--json", HF_HUB_CACHE=str(tmp_path))
    assert json.loads(done.stdout)["tensors"]["blk.29.ffn_up.weight"]["bytes"] == {
        "host": 1536 * 576 * 34 // 32
    }
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
