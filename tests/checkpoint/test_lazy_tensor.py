"""Lazy tensors give what numpy gives, whichever rows are read."""

import numpy as np
import pytest

from llmdeploy.checkpoint import lazy_tensor
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.safetensors_header import read_tensor_infos
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from tests.kit.checkpoints import write_safetensors

pytestmark = pytest.mark.quick


def store(path, tensors):
    write_safetensors(path / "model.safetensors", tensors)
    folder = LocalFolder(path)
    infos = read_tensor_infos(folder, "model.safetensors")
    reader = TensorReader(folder, Header("", {}, infos, files=("model.safetensors",)))
    return reader, [lazy_tensor.stored(info) for info in infos.values()]


def random_step(rng, tensor, array):
    rows = rng.integers(array.shape[1], size=rng.integers(1, 8))
    columns = rng.integers(array.shape[2], size=rng.integers(1, 8))
    match rng.integers(6):
        case 0:
            return tensor.take_rows(rows), array[:, rows]
        case 1:
            return tensor.take_columns(columns), array[..., columns]
        case 2:
            return tensor.transpose(), array.mT
        case 3:
            return tensor.map(np.negative), -array
        case 4:
            return lazy_tensor.concatenate([tensor, tensor]), np.concatenate([array, array])
    shape = rng.permutation(array.shape).tolist()
    return tensor.reshape(*shape), array.reshape(shape)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_any_chain_of_operations_gives_numpys_result(tmp_path, dtype):
    rng = np.random.default_rng(0)
    experts = rng.normal(size=(3, 5, 4)).astype(dtype)
    reader, parts = store(tmp_path, {str(i): values for i, values in enumerate(experts)})
    with reader:
        for _ in range(200):
            tensor, array = lazy_tensor.stack(parts), experts
            for _ in range(4):
                tensor, array = random_step(rng, tensor, array)
            rows = rng.integers(tensor.info.num_rows, size=6)
            values = dequantize_to_float32(tensor.read(reader, rows), tensor.info.type)
            assert tensor.shape == array.shape
            assert np.array_equal(values, array.reshape(-1, array.shape[-1])[rows])


def test_mxfp4_keeps_the_values_of_its_specification(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(2, 3, 4, 32), dtype=np.uint8)
    scales = rng.integers(120, 130, size=(2, 3, 4), dtype=np.uint8)
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = np.concatenate([magnitudes, -magnitudes])[codes] * 2 ** (scales[..., None] - 127.0)
    reader, parts = store(tmp_path, {"down_proj_blocks": blocks, "down_proj_scales": scales})
    tensor = lazy_tensor.mxfp4(*parts)
    with reader:
        values = dequantize_to_float32(tensor.read(reader, np.arange(6)), tensor.info.type)
    assert tensor.shape == (2, 3, 128)
    assert np.array_equal(values, expected.reshape(6, 128))
