"""Lists the conversions, and finds the one for a checkpoint or for a module of a GGUF model."""

from typing import NamedTuple

import numpy as np

from llmdeploy.checkpoint.conversion.declaration import Conversion
from llmdeploy.checkpoint.conversion.families import (
    bert,
    deepseek,
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    phi3,
    qwen,
    qwen_delta_net,
)
from llmdeploy.checkpoint.conversion.renaming import gguf_name
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.hf_config import HfConfig

_FAMILIES = (
    bert,
    deepseek,
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    phi3,
    qwen,
    qwen_delta_net,
)
CONVERSIONS: list[Conversion] = [each for family in _FAMILIES for each in family.CONVERSIONS]


def choose_conversion(config: HfConfig) -> Conversion:
    quantization = config.section("quantization_config")
    is_mxfp4 = config.get("model_type") == "gpt_oss" and quantization.get("quant_method") == "mxfp4"
    if quantization.values and not is_mxfp4:
        raise quantization.refusal(
            f"checkpoints quantized as {quantization.get('quant_method', 'this')!s:.60} are not "
            "supported; use the 16-bit checkpoint or a GGUF file of this model"
        )
    for conversion in CONVERSIONS:
        if config.get("model_type") in conversion.model_types and conversion.applies(config):
            return conversion
    raise config.unsupported("model_type")


class ConvertedModule(NamedTuple):
    """The GGUF matrix `tensor` is the module's weight[row_order][:, column_order].

    An order is None where nothing moves. A file may hold the matrix fused with others.
    """

    tensor: str
    row_order: np.ndarray | None
    column_order: np.ndarray | None


def find_converted_module(base: Header, hf_module: str) -> ConvertedModule | None:
    """Tells what becomes of a linear module or an embedding, such as model.layers.0.mlp.up_proj.

    Returns None if the module is unknown, or if it is split or stacked with other experts.
    """
    prefix = f"{base.architecture}."
    settings = {key.removeprefix(prefix): value for key, value in base.metadata.items()}
    num_layers = settings["block_count"] - settings.get("nextn_predict_layers", 0)
    found = []
    for conversion in CONVERSIONS:
        name, _ = gguf_name(conversion, f"{hf_module}.weight", num_layers)
        is_renamed = bool(name.suffix) and conversion.architecture == base.architecture
        if (
            is_renamed
            and not name.module.endswith("_exps")
            and name.module not in conversion.splits
        ):
            rows = conversion.row_orders.get(name.module)
            columns = conversion.column_orders.get(name.module)
            module = ConvertedModule(
                tensor=str(name),
                row_order=rows(settings) if rows else None,
                column_order=columns(settings) if columns else None,
            )
            found.append(module)
    # An architecture's dense and sparse conversions may give one module different names.
    return max(found, key=lambda module: module.tensor in base.tensors, default=None)
