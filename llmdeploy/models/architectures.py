"""The architectures that llmdeploy runs, each as the layers that its header describes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.models.description import Description, Layer
from llmdeploy.models.reading import Reading
from pallas_kernels.gate import Gate


def _llama(model: Reading) -> list[Layer]:
    model.require("expert_count", 0)
    layer = Layer(
        model.heads(adjacent_pairs=True), model.rope(), model.count("feed_forward_length")
    )
    return [layer] * model.layers


def _gpt_oss(model: Reading) -> list[Layer]:
    full = Layer(
        model.heads(adjacent_pairs=False),
        model.rope(),
        model.count("expert_feed_forward_length"),
        Gate(slope=1.702, limit=7.0, up_offset=1.0),
        "post_attention_norm",
        model.count("expert_count"),
        model.count("expert_used_count"),
    )
    if full.experts_used > full.experts:
        raise model.refusal(f"it uses {full.experts_used} experts of {full.experts}")
    sliding = replace(
        full, heads=replace(full.heads, window=model.count("attention.sliding_window"))
    )
    for i in range(model.layers):
        model.tensor(f"blk.{i}.attn_sinks.weight", full.heads.queries)
    return [full if i % 2 else sliding for i in range(model.layers)]


ARCHITECTURES: dict[str, Callable[[Reading], list[Layer]]] = {"llama": _llama, "gpt-oss": _gpt_oss}


def describe(header: Header) -> Description:
    if header.architecture not in ARCHITECTURES:
        raise InputError(
            f"{header.name}: the architecture '{header.architecture}' is not supported; "
            f"llmdeploy runs: {', '.join(ARCHITECTURES)}"
        )
    reading = Reading(header)
    return reading.describe(ARCHITECTURES[header.architecture](reading))
