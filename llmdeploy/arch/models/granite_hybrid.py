"""Granite 4.0-H: Granite, with Mamba-2 in place of attention in most layers."""

from dataclasses import replace

from llmdeploy.arch.block import Layer
from llmdeploy.arch.blocks.mamba2 import read_mamba2
from llmdeploy.arch.blocks.recurrent import has_kv_heads
from llmdeploy.arch.models import granite
from llmdeploy.arch.settings import Settings


def read_layer(settings: Settings, layer: int) -> Layer:
    if has_kv_heads(settings, layer):
        return granite.read_layer(settings, layer)
    return granite.layer_with(read_mamba2(settings), settings, layer)


FAMILY = replace(granite.FAMILY, architectures=("granitehybrid",), read_layer=read_layer)
