"""Gives a checkpoint's tensors GGUF's names and layouts, as a `Conversion` declares them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

from llmdeploy.checkpoint.conversion.declaration import Conversion, Settings, Tensors
from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.checkpoint.lazy_tensor import LazyTensor, concatenate, stack, stored
from llmdeploy.errors import InputError

_WRAPPERS = re.compile(r"((model|language_model|backbone|bert|roberta)\.)*")
_LAYER = re.compile(r"(encoder\.layers?|layers|mtp\.layers)\.(\d{1,4})\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_SUFFIXES = {"weight": ".weight", "bias": ".bias", "gamma": ".weight", "beta": ".bias"}


class Name(NamedTuple):
    """A GGUF tensor's name, such as blk.3 . attn_q . weight."""

    layer: int | None
    module: str
    suffix: str

    def __str__(self) -> str:
        prefix = "" if self.layer is None else f"blk.{self.layer}."
        return prefix + self.module + self.suffix


def gguf_name(conversion: Conversion, hf_name: str, num_layers: int) -> tuple[Name, int | None]:
    """Also returns the number of the expert, if this is one expert's tensor.

    The name of a tensor that the conversion does not know stays whole, as `Name.module`.
    """
    name = _WRAPPERS.sub("", hf_name, count=1)
    layer = num_layers if name.startswith("mtp.") else None
    if match := _LAYER.match(name):
        layer = (layer or 0) + int(match[2])
        name = name[match.end() :]
    expert = _EXPERT.search(name)
    module, suffix = _split_suffix(_EXPERT.sub("*", name))
    if module not in conversion.names:
        return Name(None, hf_name, ""), None
    new_module, new_suffix = _split_suffix(conversion.names[module])
    if layer is not None and new_module == "token_embd":
        new_module = "nextn.embed_tokens"  # An MTP layer has a copy of its own.
    return Name(layer, new_module, new_suffix or suffix), int(expert[0]) if expert else None


def _split_suffix(name: str) -> tuple[str, str]:
    module, _, last = name.rpartition(".")
    return (module, _SUFFIXES[last]) if last in _SUFFIXES else (name, "")


def rename(
    conversion: Conversion, infos: Mapping[str, TensorInfo], num_layers: int
) -> dict[Name, LazyTensor]:
    """Renames the tensors, and stacks those of experts."""
    tensors = {}
    experts: dict[Name, dict[int, LazyTensor]] = defaultdict(dict)
    for hf_name, info in infos.items():
        if conversion.mtp_layers == "dropped" and _is_mtp(hf_name, num_layers):
            continue
        name, expert = gguf_name(conversion, hf_name, num_layers)
        if expert is not None:
            experts[name][expert] = stored(info)
        elif name in tensors:
            raise InputError(f"{hf_name} is stored twice, under different names")
        else:
            tensors[name] = stored(info)
    for name, parts in experts.items():
        if missing := set(range(len(parts))) - parts.keys():
            raise InputError(f"{name} lacks the expert {min(missing)}")
        with _naming(name):
            tensors[name] = stack([parts[expert] for expert in range(len(parts))])
    return tensors


def _is_mtp(hf_name: str, num_layers: int) -> bool:
    name = _WRAPPERS.sub("", hf_name, count=1)
    return name.startswith(("mtp.", f"layers.{num_layers}."))


def rearrange(
    conversion: Conversion, renamed: Mapping[Name, LazyTensor], settings: Settings
) -> Tensors:
    tensors: dict[Name, LazyTensor] = {}
    for name, tensor in renamed.items():
        with _naming(name):
            tensor = _transform(conversion, name, tensor, settings)
            split = conversion.splits.get(name.module)
            parts = split(tensor, settings) if split else {name.module: tensor}
        tensors |= {name._replace(module=module): part for module, part in parts.items()}
    for fused, modules in conversion.fusions.items():
        for first in [name for name in tensors if name.module == modules[0]]:
            names = [first._replace(module=module) for module in modules]
            if all(name in tensors for name in names):
                with _naming(first):
                    joined = concatenate([tensors.pop(name) for name in names])
                tensors[first._replace(module=fused)] = joined
    return {str(name): tensor for name, tensor in tensors.items()}


def _transform(
    conversion: Conversion, name: Name, tensor: LazyTensor, settings: Settings
) -> LazyTensor:
    if name.module in conversion.row_orders:
        order = conversion.row_orders[name.module](settings)
        # The outputs of a vector or a convolution lie along its first axis too.
        tensor = tensor.reshape(len(order), *tensor.shape[1:])
        if len(tensor.shape) == 1:
            tensor = tensor.take_columns(order)
        else:
            rows = tensor.reshape(len(order), tensor.shape[-1])
            tensor = rows.take_rows(order).reshape(*tensor.shape)
    if name.module in conversion.column_orders and name.suffix == ".weight":
        order = conversion.column_orders[name.module](settings)
        tensor = tensor.reshape(*tensor.shape[:-1], len(order)).take_columns(order)
    for pattern, transform in conversion.transforms.items():
        if fnmatchcase(name.module + name.suffix, pattern):
            tensor = transform(tensor, settings)
    return tensor


@contextmanager
def _naming(name: Name) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise InputError(f"{name} does not suit config.json: {error}") from None
