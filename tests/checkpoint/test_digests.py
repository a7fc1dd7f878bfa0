"""A model is known by its whole content: in saved plans, deployments and quantized copies."""

import hashlib
import json
import os
import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llmdeploy
from llmdeploy import InputError
from llmdeploy.checkpoint import digests
from llmdeploy.deploy.planning import plan_deployment
from llmdeploy.plans.saved import check_pins, read_plan, save_plan
from llmdeploy.quantize.convert import prepare_gguf
from tests.kit import make_gguf
from tests.kit.editing import rewrite

MIB = 1 << 20


def edit_in_place(path, offset, data=b"\x01\x02"):
    """Overwrites some bytes, and keeps the file's size, inode and mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def save_and_read(recipe, path):
    save_plan(llmdeploy.plan(recipe), path)
    return read_plan(path)


@pytest.fixture
def hashed_files(monkeypatch):
    """A list that gains a file's path each time that the file is read and hashed."""
    paths = []
    hash_file = digests._hash_file

    def record_and_hash(path):
        paths.append(path)
        return hash_file(path)

    monkeypatch.setattr(digests, "_hash_file", record_and_hash)
    return paths


@given(st.integers(0, 20_000), st.lists(st.integers(0, 19_999), max_size=3))
def test_a_digest_covers_every_byte_whether_in_a_hole_or_not(tmp_path_factory, size, offsets):
    path = tmp_path_factory.mktemp("holes") / "file"
    content = bytearray(size)
    with path.open("wb") as file:
        file.truncate(size)
        for offset in offsets:
            if offset < size:
                content[offset] = 7
                os.pwrite(file.fileno(), b"\x07", offset)
    chunks = (hashlib.sha256(content[i : i + 4096]).digest() for i in range(0, size, 4096))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digests, "_CHUNK_BYTES", 4096)
        assert digests._hash_file(path).endswith(hashlib.sha256(b"".join(chunks)).hexdigest())


def test_a_saved_plan_notices_any_edit_and_reads_a_file_once(tmp_path, hashed_files):
    model = tmp_path / "m.gguf"
    make_gguf.write("llama-3-8b", model)
    recipe = {"model": {"source": model}, "profile": "h100"}
    llmdeploy.plan(recipe)
    assert not hashed_files
    plan = save_and_read(recipe, tmp_path / "plan.json")
    assert check_pins(plan) == save_and_read(recipe, tmp_path / "again.json")
    assert hashed_files == [model]
    model.touch()
    check_pins(plan)
    edit_in_place(model, 1001 * MIB + 12345)
    with pytest.raises(InputError, match="m.gguf has changed"):
        check_pins(plan)


def test_a_saved_plan_pins_its_draft_model_and_a_shard_without_tensors(tiny, tmp_path):
    rewrite(tiny, tmp_path / "m.gguf", small_first_shard=True, split_max_tensors=99)
    first = tmp_path / "m-00001-of-00002.gguf"
    draft = shutil.copy(tiny, tmp_path / "draft.gguf")
    serving = {"speculative": {"type": "draft", "source": draft}}
    plan = save_and_read({"model": {"source": first}, "serving": serving}, tmp_path / "plan.json")
    key = b"rope.freq_base"
    edit_in_place(first, first.read_bytes().index(key) + len(key) + 4)
    edit_in_place(draft, 5 * MIB)
    with pytest.raises(InputError, match=r"draft.gguf, .*00001-of-00002.gguf has changed"):
        check_pins(plan)


def test_a_plan_with_sampled_digests_still_applies(tmp_path):
    model = tmp_path / "m.gguf"
    make_gguf.write("tiny-llama", model)
    path = tmp_path / "plan.json"
    save_and_read({"model": {"source": model}}, path)
    content = model.read_bytes()
    last = len(content) - (1 << 16)
    samples = b"".join(content[at : at + (1 << 16)] for at in (*range(0, last, 1 << 16), last))
    old = {str(model): hashlib.sha256(b"%d" % len(content) + samples).hexdigest()}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"digests": old}))
    assert check_pins(read_plan(path)).digests == old
    edit_in_place(model, 5 * MIB)
    with pytest.raises(InputError, match="m.gguf has changed"):
        check_pins(read_plan(path))


@pytest.mark.quick
def test_a_deployment_changes_with_its_models_content_only(tiny, tmp_path, hashed_files):
    model = shutil.copy(tiny, tmp_path / "m.gguf")
    recipe = tmp_path / "r.yaml"
    recipe.write_text("model: {source: m.gguf}")
    wanted = plan_deployment(str(recipe), [])
    first = wanted.identity()
    model.touch()
    assert wanted.identity() == wanted.identity(read_files=False) == first
    edit_in_place(model, 5 * MIB)
    hashed_files.clear()
    assert wanted.identity(read_files=False) != first and not hashed_files
    assert wanted.identity() != first


@pytest.mark.quick
def test_a_replaced_source_is_quantized_again(tiny, tmp_path):
    model = shutil.copy(tiny, tmp_path / "m.gguf")

    def first_weight():
        plan = llmdeploy.plan({"model": {"source": model}, "quantization": {"weights": "Q8_0"}})
        folder, header = prepare_gguf(plan)
        tensor = gguf.GGUFReader(folder.fetch(header.files[0])).tensors[0]
        return gguf.dequantize(tensor.data, tensor.tensor_type).flat[0]

    assert abs(first_weight()) < 50
    edit_in_place(model, gguf.GGUFReader(model).tensors[0].data_offset, np.float32(127).tobytes())
    assert first_weight() == 127
