"""Reads a plan's LoRA adapters, as one A and one B for each matrix that they change."""

from contextlib import ExitStack

import numpy as np

from llmdeploy.arch.lora import lora_names
from llmdeploy.checkpoint.adapters import LoraPair, read_lora_pairs
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from llmdeploy.errors import InputError
from llmdeploy.plans.model_plan import PlacedModel


class AdapterWeights(ExitStack):
    """Keeps the adapters' files open for a `with` block."""

    def __init__(self, plan: PlacedModel, model: Header) -> None:
        super().__init__()
        self._plan = plan
        self._pairs: dict[str, list[tuple[TensorReader, LoraPair]]] = {}  # by A's name and by B's
        for adapter in plan.adapters:
            source = adapter.source
            reader = self.enter_context(TensorReader(source.folder(), source.header()))
            for matrix, pair in read_lora_pairs(adapter, model):
                for name in lora_names(matrix):
                    self._pairs.setdefault(name, []).append((reader, pair))
        if self._pairs.keys() != plan.tensors.keys() - plan.model_tensors.keys():
            raise InputError("an adapter has changed since it was planned")

    def __contains__(self, name: str) -> bool:
        return name in self._pairs

    def values(self, name: str) -> np.ndarray:
        """The adapters lie one after another along the rank, and zeros pad it."""
        is_a = name.endswith(lora_names("")[0])
        joined = np.zeros(self._plan.tensors[name].shape, np.float32)
        by_rank = joined if is_a else joined.swapaxes(-1, -2)
        start = 0
        for reader, pair in self._pairs[name]:
            part = by_rank[..., start : start + pair.rank, :]
            if part.shape[-2] < pair.rank:
                raise InputError("an adapter has changed since it was planned")
            if is_a:
                columns = slice(None) if pair.column_order is None else pair.column_order
                part[:] = _read(reader, pair.a).reshape(part.shape)[..., columns]
            else:
                rows = slice(None) if pair.row_order is None else pair.row_order
                b = pair.scale * _read(reader, pair.b)[..., rows, :]
                part[..., pair.first_row : pair.first_row + b.shape[-2]] = b.swapaxes(-1, -2)
            start += pair.rank
        if not np.abs(joined).max() <= np.finfo(np.float16).max:
            raise InputError(f"{name} holds NaN, or values beyond float16's range")
        return joined.astype(np.float16)


def _read(reader: TensorReader, info: TensorInfo) -> np.ndarray:
    rows = reader.read_rows(info, 0, info.num_rows)
    return dequantize_to_float32(rows, info.type).reshape(info.shape)
