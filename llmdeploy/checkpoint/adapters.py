"""Reads LoRA adapters: llama.cpp's GGUF files, and PEFT's folders."""

import math
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from llmdeploy.checkpoint.conversion.registry import find_converted_module
from llmdeploy.checkpoint.file_choice import choose_file
from llmdeploy.checkpoint.folders import find_folders
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.hf_config import read_json_object
from llmdeploy.checkpoint.peft_config import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, read_peft_config
from llmdeploy.checkpoint.safetensors_header import read_tensor_infos
from llmdeploy.checkpoint.source import Source, split_address
from llmdeploy.errors import InputError

# A model's file may hold these projections as one matrix, where an adapter has them apart.
_FUSED_MATRICES = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class AdapterSource(Source):
    """Its `file` is a GGUF file, or PEFT's safetensors."""

    @property
    def is_peft(self) -> bool:
        return str(self.file).endswith(".safetensors")

    def header(self) -> Header:
        """For PEFT, the metadata is its config, and the tensors keep their names."""
        if not self.file or not self.is_peft:
            return super().header()
        folder = self.folder()
        config_file = str(PurePosixPath(self.file).with_name(PEFT_CONFIG_FILE))
        return Header(
            name=folder.display_name(self.file),
            metadata=read_json_object(folder, config_file),
            tensors=read_tensor_infos(folder, self.file),
            files=(self.file, config_file),
        )


@dataclass(frozen=True)
class Adapter:
    source: AdapterSource
    scale: float


@dataclass(frozen=True)
class LoraPair:
    """What an adapter adds to one matrix: scale * B @ A."""

    a: TensorInfo  # [rank, columns], or a stack of those for experts
    b: TensorInfo  # [rows, rank]
    scale: float
    row_order: np.ndarray | None = None  # takes B's rows to the order of the model's GGUF
    column_order: np.ndarray | None = None  # the same for A's columns
    first_row: int = 0  # of those that it changes, in a matrix that is fused with others

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def locate_adapter(address: str, revision: str | None) -> AdapterSource:
    location, file = split_address(address)
    folder = find_folders(location, revision)[0]
    if not (file or "").endswith((".safetensors", ".gguf")):
        in_folder = str(PurePosixPath(file or "", PEFT_WEIGHTS_FILE))
        file = in_folder if in_folder in folder.list_files() else choose_file(folder, file, None)
    if not file:
        raise InputError(f"{location} holds neither {PEFT_WEIGHTS_FILE} nor a GGUF adapter")
    return AdapterSource(location, folder.commit, file)


def read_lora_pairs(adapter: Adapter, model: Header) -> list[tuple[str, LoraPair]]:
    """Returns each of the adapter's pairs, with the name of the model's matrix that it changes."""
    header = adapter.source.header()
    read = _peft_pairs if adapter.source.is_peft else _gguf_pairs
    pairs = read(header, model, adapter.scale)
    if not pairs:
        raise InputError(f"{header.name} holds no LoRA matrices")
    try:
        return [_fit_to_model(name, pair, model) for name, pair in pairs.items()]
    except InputError as error:
        raise InputError(f"{header.name} is for another model: {error}") from None


def _fit_to_model(name: str, pair: LoraPair, model: Header) -> tuple[str, LoraPair]:
    num_rows = math.prod(pair.b.shape[-2:-1])
    if name in model.tensors:
        shape = model.tensors[name].shape
    else:
        name, first_row = _find_in_fused_matrix(name, num_rows, model)
        pair = replace(pair, first_row=first_row)
        *stack, _, columns = model.tensors[name].shape
        shape = (*stack, num_rows, columns)
    # A file's [1, n] is read as a vector, so A of rank 1 is known by its size.
    a_size = math.prod((*shape[:-2], pair.rank, shape[-1]))
    fits_a = pair.a.shape[-1] == shape[-1] and math.prod(pair.a.shape) == a_size
    if not fits_a or pair.b.shape[:-1] != shape[:-1] or len(shape) < 2:
        raise InputError(f"{pair.b.shape} times {pair.a.shape} is not the shape of {name}, {shape}")
    return name, pair


def _find_in_fused_matrix(name: str, num_rows: int, model: Header) -> tuple[str, int]:
    """Returns the matrix that holds `name` together with others, and its first row there."""
    layer, _, part = name.removesuffix(".weight").rpartition(".")
    for fused, parts in _FUSED_MATRICES.items():
        info = model.tensors.get(f"{layer}.{fused}.weight")
        if info and part in parts and len(info.shape) > 1:
            # All parts after the first are of one size.
            index = parts.index(part)
            first_row = info.shape[-2] - num_rows * (len(parts) - index) if index else 0
            if first_row >= 0 and num_rows < info.shape[-2]:
                return f"{layer}.{fused}.weight", first_row
    raise InputError(f"this one has no {name}")


def _gguf_pairs(header: Header, model: Header, scale: float) -> dict[str, LoraPair]:
    metadata = header.metadata
    if metadata.get("adapter.type") != "lora":
        raise InputError(f"{header.name} is not a LoRA adapter")
    if "adapter.alora.invocation_tokens" in metadata:
        raise InputError(f"{header.name} is an activated LoRA, which is not supported")
    if header.architecture != model.architecture:
        raise InputError(
            f"{header.name} is for {header.architecture} models, not {model.architecture}"
        )
    alpha = metadata.get("adapter.lora.alpha", 0)
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise InputError(f"{header.name}: adapter.lora.alpha is not a number")
    return {
        name: LoraPair(a, b, scale * alpha / b.shape[-1] if alpha else scale)
        for name, (a, b) in _paired(header, ".lora_a", ".lora_b").items()
    }


def _peft_pairs(header: Header, model: Header, scale: float) -> dict[str, LoraPair]:
    config = read_peft_config(header)
    pairs = {}
    for name, (a, b) in _paired(header, ".lora_A.weight", ".lora_B.weight").items():
        module = name.removeprefix("base_model.model.")
        converted = find_converted_module(model, module)
        if converted is None:
            raise InputError(
                f"{header.name}: {module} is no plain matrix of a {model.architecture} model"
            )
        pairs[converted.tensor] = LoraPair(
            a,
            b,
            scale=scale * config.scale_of(module, rank=b.shape[-1]),
            row_order=converted.row_order,
            column_order=converted.column_order,
        )
    return pairs


def _paired(
    header: Header, a_suffix: str, b_suffix: str
) -> dict[str, tuple[TensorInfo, TensorInfo]]:
    """A and B, by what their names share."""
    pairs = {}
    for name in header.tensors:
        stem = name.removesuffix(a_suffix).removesuffix(b_suffix)
        a = header.tensors.get(stem + a_suffix)
        b = header.tensors.get(stem + b_suffix)
        if stem == name or not a or not b:
            raise InputError(f"{header.name}: {name} is not part of a pair of LoRA matrices")
        pairs[stem] = a, b
    return pairs
